#include "safetensors.h"

#include <algorithm>
#include <cstring>

#include "errors.h"
#include "json.h"

namespace trainexport {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // as the safetensors library has it
constexpr const char* kMetadata = "__metadata__";

void parse(std::string_view bytes, TensorFile& file) {
  uint64_t length = 0;
  require(bytes.size() >= kLengthBytes, "it is too short");
  std::memcpy(&length, bytes.data(), kLengthBytes);
  require(length <= kMaxHeaderBytes && length <= bytes.size() - kLengthBytes, "its header is too long");
  file.header = bytes.substr(0, kLengthBytes + length);
  const std::string_view body = bytes.substr(file.header.size());
  const Json header = parse_json(file.header.substr(kLengthBytes));

  std::vector<std::pair<uint64_t, uint64_t>> places;
  for (const auto& [name, entry] : members(header)) {
    if (name == kMetadata) {
      if (!entry.is_null()) file.metadata = entry.get<Metadata>();
      continue;
    }
    const Type type = type_of(name, dtype_in_safetensors(entry.at("dtype")), entry.at("shape"));
    const uint64_t start = count_of(entry.at("data_offsets").at(0));
    const uint64_t end = count_of(entry.at("data_offsets").at(1));
    require(end <= body.size(), "it is cut short");
    require(start <= end && end - start == type.bytes(), quote(name) + " has the wrong number of bytes");
    file.tensors.emplace(name, View{name, type, body.data() + start});
    places.emplace_back(start, end);
  }
  std::sort(places.begin(), places.end());
  uint64_t covered = 0;
  for (const auto& [start, end] : places) {
    require(start == covered, "its tensors overlap or leave gaps");
    covered = end;
  }
  require(covered == body.size(), "it has bytes after its last tensor");
}

}  // namespace

TensorFile::TensorFile(std::string path, std::string_view bytes) : path(std::move(path)) {
  try {
    reading_json([&] { parse(bytes, *this); });
  } catch (const Damage& problem) {
    throw ArtifactError(this->path + " is not a whole safetensors file (" + problem.what() + ").");
  }
}

void TensorFile::expect(const std::map<std::string, Type>& types) const {
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  for (const auto& [key, type] : types) {
    if (!tensors.count(key)) missing.push_back(key);
  }
  for (const auto& [key, view] : tensors) {
    if (!types.count(key)) extra.push_back(key);
  }
  if (!missing.empty()) throw ArtifactError(path + " lacks the tensors " + some(missing) + ".");
  if (!extra.empty())
    throw ArtifactError(path + " holds tensors that the artifact does not have: " + some(extra) + ".");
  for (const auto& [key, type] : types) {
    const Type& found = tensors.at(key).type;
    if (found == type) continue;
    throw ArtifactError(path + ": expected " + quote(key) + " to be " + type.text() + ", and found " + found.text() +
                        ".");
  }
}

FileParts::FileParts(std::vector<View> tensors, const Metadata& metadata) : tensors_(std::move(tensors)) {
  // The widest elements go first, so that each tensor is aligned.
  std::stable_sort(tensors_.begin(), tensors_.end(),
                   [](const View& one, const View& other) { return one.type.dtype->size > other.type.dtype->size; });
  Json header = {{kMetadata, metadata}};
  uint64_t start = 0;
  for (const View& tensor : tensors_) {
    const std::string dtype = tensor.type.dtype->in_safetensors;
    if (dtype.empty() || tensor.name == kMetadata) {
      throw InputError("A safetensors file cannot hold " + quote(tensor.name) + ", which is " + tensor.type.text() +
                       ".");
    }
    const uint64_t end = start + tensor.type.bytes();
    header[tensor.name] = {{"dtype", dtype}, {"shape", tensor.type.shape}, {"data_offsets", {start, end}}};
    start = end;
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    throw InputError("Expected the tensors' names to be UTF-8.");
  }
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  const uint64_t length = text.size();
  header_ = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

std::vector<std::string_view> FileParts::all() const {
  std::vector<std::string_view> parts{header_};
  for (const View& tensor : tensors_) parts.push_back(tensor.bytes());
  return parts;
}

}  // namespace trainexport
