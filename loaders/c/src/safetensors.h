// The safetensors format: the length of a header, the header as JSON, and then the tensors' bytes.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tensor.h"

namespace trainexport {

using Metadata = std::map<std::string, std::string>;

// Its views point into the bytes that it was given. path is for the errors.
struct TensorFile {
  TensorFile(std::string path, std::string_view bytes);

  // Throws ArtifactError unless it holds exactly these tensors.
  void expect(const std::map<std::string, Type>& types) const;

  std::string path;
  std::string_view header;  // with its length before it
  Metadata metadata;
  std::map<std::string, View> tensors;
};

// A file to write. Its parts point into its own header and into the tensors' memory.
class FileParts {
 public:
  FileParts(std::vector<View> tensors, const Metadata& metadata);

  std::string& header() { return header_; }
  std::vector<std::string_view> all() const;

 private:
  std::string header_;
  std::vector<View> tensors_;
};

}  // namespace trainexport
