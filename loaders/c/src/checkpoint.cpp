#include "checkpoint.h"

#include "errors.h"
#include "json.h"
#include "sha256.h"

namespace trainexport {
namespace {

constexpr const char* kKey = "trainexport";  // of the header, in the file's metadata
constexpr const char* kFormat = "trainexport-checkpoint";
constexpr int64_t kVersion = 1;
// The file's digest is taken while the header's own field for it holds this.
constexpr std::string_view kUnsealed = "0000000000000000000000000000000000000000000000000000000000000000";

struct Header {
  std::string artifact;
  std::string sha256;
  std::string notes;
};

size_t place_of(std::string_view digest, std::string_view header) { return header.find(digest, header.find("sha256")); }

Header read_header(const TensorFile& file) {
  const auto text = file.metadata.find(kKey);
  if (text == file.metadata.end()) {
    throw ArtifactError(file.path + " is not a checkpoint. If it holds plain weights, use load_state_dict.");
  }
  try {
    return reading_json([&] {
      const Json json = parse_json(text->second);
      if (const int64_t version = count_of(json.at("version")); version > kVersion) {
        throw ArtifactError(file.path + " has format version " + std::to_string(version) +
                            ", which is newer. Upgrade trainexport.");
      }
      const Json notes = json.value("notes", Json::object());
      require(json.at("format") == kFormat && notes.is_object(), "it is not of a checkpoint");
      return Header{json.at("artifact"), json.at("sha256"), notes.dump()};
    });
  } catch (const Damage& problem) {
    throw ArtifactError(file.path + " has a damaged header (" + problem.what() + ").");
  }
}

bool is_sealed(std::string_view bytes, const TensorFile& file, const std::string& digest) {
  const size_t at = place_of(digest, file.header);
  if (at == std::string_view::npos) return false;
  return sha256({bytes.substr(0, at), kUnsealed, bytes.substr(at + digest.size())}) == digest;
}

Json parse_notes(const std::string& text) {
  try {
    Json notes = reading_json([&] { return parse_json("[" + text + "]"); });  // as deep as it will be in the header
    require(notes.size() == 1 && notes.at(0).is_object(), "it is something else");
    return notes.at(0);
  } catch (const Damage& problem) {
    throw InputError(std::string("Expected the notes to be a JSON object, but ") + problem.what() + ".");
  }
}

}  // namespace

Checkpoint parse_checkpoint(const std::string& path, std::string_view bytes, const Manifest& manifest) {
  TensorFile file(path, bytes);
  const Header header = read_header(file);
  if (!is_sealed(bytes, file, header.sha256)) {
    throw ArtifactError(path + " does not match its own checksum, so it was altered or damaged.");
  }
  if (header.artifact != manifest.id) {
    throw ArtifactError(path + " is a checkpoint of another artifact (id " + header.artifact.substr(0, 12) + ", not " +
                        manifest.id.substr(0, 12) + "). If that was an earlier build of the same model, take its " +
                        "weights with `trainexport weights`, and pass those to load_state_dict.");
  }
  std::map<std::string, Type> expected;
  for (const auto& [key, state] : manifest.state) {
    if (state.changes) expected.emplace(key, state.type);
  }
  for (const Weight& weight : manifest.weights) {  // a frozen one is there if it was replaced
    if (!weight.bits && file.tensors.count(weight.key)) expected.emplace(weight.key, weight.type);
  }
  file.expect(expected);
  return {std::move(file), header.notes};
}

FileParts checkpoint_parts(const Manifest& manifest, std::vector<View> tensors, const std::string& notes) {
  const Json header = {{"format", kFormat},
                       {"version", kVersion},
                       {"artifact", manifest.id},
                       {"sha256", kUnsealed},
                       {"notes", parse_notes(notes)}};
  FileParts parts(std::move(tensors), {{kKey, header.dump()}});
  const std::string digest = sha256(parts.all());
  parts.header().replace(place_of(kUnsealed, parts.header()), digest.size(), digest);
  return parts;
}

}  // namespace trainexport
