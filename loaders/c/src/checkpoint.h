// A checkpoint: one safetensors file with the state that training changes, and a header in its metadata.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "manifest.h"
#include "safetensors.h"

namespace trainexport {

struct Checkpoint {
  TensorFile file;
  std::string notes;  // a JSON object
};

// Throws ArtifactError unless it is whole, and belongs to this artifact.
Checkpoint parse_checkpoint(const std::string& path, std::string_view bytes, const Manifest& manifest);

FileParts checkpoint_parts(const Manifest& manifest, std::vector<View> tensors, const std::string& notes);

}  // namespace trainexport
