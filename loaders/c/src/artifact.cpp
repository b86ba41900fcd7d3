#include "artifact.h"

#include <filesystem>

#include "errors.h"
#include "sha256.h"

namespace trainexport {
namespace {

Manifest open_manifest(const std::string& folder) {
  const std::string remedy = " Expected the folder that `trainexport build` wrote.";
  const std::string path = folder + "/" + kManifest;
  std::error_code unknown;  // the file's own opening then says what is wrong
  const std::filesystem::file_type kind = std::filesystem::status(folder, unknown).type();
  if (kind == std::filesystem::file_type::not_found) throw ArtifactError(folder + " does not exist." + remedy);
  if (kind == std::filesystem::file_type::regular) {
    throw ArtifactError(folder + " is a file." + remedy + " If it is a zip of one, unpack it first.");
  }
  if (!std::filesystem::exists(path, unknown) && !unknown) {
    throw ArtifactError(folder + " is not an artifact: it has no " + kManifest + "." + remedy);
  }
  return parse_manifest(folder, MappedFile(path).bytes());
}

MappedFile open_checked(const std::string& folder, const File& expected) {
  const std::string path = folder + "/" + expected.name;
  std::error_code unknown;
  if (!std::filesystem::exists(path, unknown) && !unknown) throw damaged(path, "the file is missing");
  MappedFile file(path);
  if (const size_t size = file.bytes().size(); size != expected.size) {
    throw damaged(path, "expected " + std::to_string(expected.size) + " bytes and found " + std::to_string(size));
  }
  if (sha256({file.bytes()}) != expected.sha256) {
    throw damaged(path, "its checksum is not the manifest's, so it was altered or damaged");
  }
  file.release_pages();
  return file;
}

}  // namespace

Artifact::Artifact(const std::string& folder)
    : folder(folder),
      manifest(open_manifest(folder)),
      weights_file(open_checked(folder, manifest.weights_file)),
      weights(weights_file.path(), weights_file.bytes()) {
  std::map<std::string, Type> stored;
  for (const auto& [key, state] : manifest.state) {
    if (state.stored) stored.emplace(key, state.type);
  }
  weights.expect(stored);
  for (const auto& [name, entry] : manifest.entries) models.emplace(name, open_checked(folder, entry.file));
}

}  // namespace trainexport
