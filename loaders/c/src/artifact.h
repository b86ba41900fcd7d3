// An artifact's files, mapped, once each has proved to be what the manifest says. Only those that C needs are read.
#pragma once

#include <map>
#include <string>

#include "files.h"
#include "manifest.h"
#include "safetensors.h"

namespace trainexport {

struct Artifact {
  explicit Artifact(const std::string& folder);

  std::string folder;
  Manifest manifest;
  MappedFile weights_file;
  TensorFile weights;
  std::map<std::string, MappedFile> models;  // by entry point
};

}  // namespace trainexport
