#include "manifest.h"

#include <algorithm>
#include <set>

#include "errors.h"
#include "json.h"

namespace trainexport {
namespace {

constexpr int64_t kNewestVersion = 2;
constexpr size_t kMaxBytes = 64 << 20;
// State that starts as zeros takes no room in the file. Optimizers and accumulators need at most 4 times the weights.
constexpr double kZerosPerStoredByte = 16;
constexpr double kZerosAllowance = 16 << 20;

using Strings = std::vector<std::string>;

File read_file(const Json& manifest, const std::string& name) {
  const std::string path = "/" + name + "/";
  const bool leaves = path.find("/../") != std::string::npos || path.find("//") != std::string::npos;
  require(!leaves && name.find('\0') == std::string::npos, "the path " + quote(name) + " leaves the artifact's folder");
  require(manifest.at("files").contains(name), "it has no checksum for " + quote(name));
  const Json& file = manifest.at("files").at(name);
  return {name, static_cast<uint64_t>(count_of(file.at("size"))), file.at("sha256")};
}

void require_scalar(const Manifest& manifest, const std::string& key, trainexport_dtype code) {
  const auto found = manifest.state.find(key);
  const Type expected{dtype_by_code(code), {}};
  const bool fits = found != manifest.state.end() && found->second.type == expected && found->second.changes;
  require(fits, std::string("it lacks the ") + expected.dtype->name + " scalar " + quote(key));
}

void read_state(const Json& json, Manifest& manifest) {
  double zeros = 0;
  for (const auto& [key, entry] : members(json.at("state"))) {
    const std::string role = entry.at("role");
    StateInfo& state = manifest.state[key];
    state.type = type_of(key, dtype_by_name(entry.at("dtype")), entry.at("shape"));
    state.stored = entry.value("stored", true);
    state.written = entry.value("written", false);
    state.changes = state.written || role == "optimizer" || role == "random";
    state.restarts = entry.value("restarts", false) || role == "optimizer" || role == "accumulator";
    state.reached = entry.value("reached", "");
    if (!state.stored) zeros += static_cast<double>(state.type.bytes());
    if (const Strings names = entry.value("keys", Strings{}); !names.empty()) {
      require(state.stored, "the weight " + quote(key) + " is not stored");
      manifest.weights.push_back({key, state.type, names});
    }
  }
  const double allowed = kZerosPerStoredByte * static_cast<double>(manifest.weights_file.size) + kZerosAllowance;
  require(zeros <= allowed, "its state starts with more bytes of zeros than the limit");
  for (const char* key : {kSeed, kCounter, kUpdates}) require_scalar(manifest, key, TRAINEXPORT_INT64);
  for (size_t group = 0; group < manifest.groups; ++group)
    require_scalar(manifest, rate_key(group), TRAINEXPORT_FLOAT64);
}

Weight read_packed(const std::string& key, const Json& entry, const Manifest& manifest) {
  const std::string problem = "the parts of " + quote(key) + " do not fit it";
  const int64_t bits = count_of(entry.at("bits"));
  Weight weight{key, type_of(key, dtype_by_name(entry.at("dtype")), entry.at("shape")), entry.value("keys", Strings{})};
  const auto is_float = [](const Type& type) {
    return std::string(type.dtype->name).find("float") != std::string::npos;
  };
  require(bits == 4 || bits == 8 || bits == 16, problem);
  require(is_float(weight.type) && weight.type.shape.size() >= 2 && weight.type.elements() > 0, problem);
  require(!manifest.state.count(key), problem);
  weight.bits = static_cast<int>(bits);

  const int64_t rows = weight.type.shape[0];
  const int64_t columns = static_cast<int64_t>(weight.type.elements()) / rows;
  const auto part = [&](const std::string& name) -> const Type& {
    const auto found = manifest.state.find(weight.part(name));
    require(found != manifest.state.end() && found->second.stored && !found->second.changes, problem);
    require(found->second.type.shape.size() == 2 && found->second.type.shape[0] == rows, problem);
    return found->second.type;
  };
  const Type& codes = part("codes");
  if (bits == 16) {
    require(codes.dtype->code == TRAINEXPORT_BFLOAT16 && codes.shape[1] == columns, problem);
    return weight;
  }
  const Type& scales = part("scales");
  const int64_t length = codes.shape[1] * (8 / bits);
  const int64_t groups = scales.shape[1];
  require(codes.dtype->code == TRAINEXPORT_UINT8 && length >= columns && groups > 0 && length % groups == 0, problem);
  require(is_float(scales) && is_float(part("minimums")) && part("minimums").shape == scales.shape, problem);
  return weight;
}

Signature read_signature(const Json& json) {
  Signature signature;
  for (const auto& [key, entry] : members(json.at("tensors"))) {
    BatchTensor tensor{key, dtype_by_name(entry.at("dtype")), {}};
    require(tensor.dtype, quote(key) + " has an unknown dtype");
    for (const Json& size : items(entry.at("shape"))) {
      tensor.shape.push_back(size.is_string() ? Size{{}, size} : Size{count_of(size), size.dump()});
    }
    signature.tensors.push_back(tensor);
  }
  for (const auto& [name, entry] : members(json, "dims")) {
    Dim& dim = signature.dims[name] = {count_of(entry.at("min")), {}, entry.value("note", "")};
    if (!entry.value("max", Json()).is_null()) dim.max = count_of(entry.at("max"));
  }
  for (const Json& guard : items(json, "guards")) {
    signature.guards.push_back({guard.at("problem"), guard.value("inputs", Strings{})});
  }
  signature.static_note = json.value("static_note", "");
  return signature;
}

// This library evaluates no expression, and the first release's ONNX models do not either.
bool has_unchecked_sizes(const Json& json, const Signature& signature) {
  bool has_expressions = !items(json, "constraints").empty();
  for (const BatchTensor& tensor : signature.tensors) {
    for (const Size& size : tensor.shape) has_expressions |= !size.fixed && !signature.dims.count(size.text);
  }
  const auto is_on_sizes = [](const Guard& guard) { return starts_with(guard.problem, kWrongSizes); };
  return has_expressions && std::none_of(signature.guards.begin(), signature.guards.end(), is_on_sizes);
}

std::vector<Port> read_ports(const Json& json) {
  std::vector<Port> ports;
  for (const auto& [name, port] : members(json)) ports.push_back({name, port.at(0), port.at(1)});
  return ports;
}

void check_ports(const EntryInfo& entry, const Manifest& manifest) {
  const std::string problem = "it does not list " + entry.file.name + " rightly";
  const auto is_state = [&](const Port& port, const std::string& prefix) {
    return manifest.state.count(port.key) && starts_with(port.name, prefix + port.key);
  };
  std::vector<std::string> listed;
  std::vector<std::string> expected;
  for (const Port& port : entry.inputs) {
    require(port.role == "batch" || (port.role == "state" && is_state(port, "state/")), problem);
    if (port.role == "batch") listed.push_back(port.key);
  }
  for (const BatchTensor& tensor : entry.signature.tensors) expected.push_back(tensor.key);
  require(listed == expected, problem);
  std::set<std::string> written;
  for (const Port& port : entry.outputs) {
    if (port.role != "state") {
      require(!starts_with(port.name, "next/") || port.role == "output", problem);
      continue;
    }
    require(is_state(port, "next/") && manifest.state.at(port.key).written && written.insert(port.key).second, problem);
  }
  const auto is_fault = [](const Port& port) { return port.role == "fault"; };
  require(expected.empty() || std::any_of(entry.outputs.begin(), entry.outputs.end(), is_fault), problem);
}

void read_entries(const std::string& folder, const Json& json, Manifest& manifest) {
  for (const auto& [name, model] : members(json.at("onnx").at("models"))) {
    if (name == "update") continue;  // it serves data parallelism
    const bool has_own_signature = name == "evaluate" || name == "predict" || starts_with(name, kMethod);
    const Json& signature = json.at("signatures").at(has_own_signature ? name : "train");
    EntryInfo entry{read_file(json, model.at("file")), read_ports(model.at("inputs")), read_ports(model.at("outputs")),
                    read_signature(signature)};
    if (has_unchecked_sizes(signature, entry.signature)) {
      throw ArtifactError(folder + " has ONNX graphs from an earlier release, which do not check a batch's sizes. " +
                          "Run `trainexport onnx " + folder + "`. Its checkpoints stay valid.");
    }
    if (name == "flush") entry.signature.tensors.clear();
    check_ports(entry, manifest);
    manifest.entries.emplace(name, std::move(entry));
  }
  require(manifest.entries.count("step"), "it lacks the entry point 'step'");
  for (const auto& [name, reason] : members(json, "unavailable")) manifest.unavailable[name] = reason;
}

Manifest read_manifest(const std::string& folder, const Json& json) {
  const std::string path = folder + "/" + kManifest;
  if (!json.is_object() || json.value("format", Json()) != "trainexport") {
    throw ArtifactError(path + " is not a trainexport manifest.");
  }
  const Json& version = json.at("version");
  require(version.is_number_unsigned() && version >= 1, version.dump() + " is not a format version");
  if (count_of(version) > kNewestVersion) {
    throw ArtifactError(path + " has format version " + version.dump() +
                        ", and this trainexport reads versions up to " + std::to_string(kNewestVersion) +
                        ". Upgrade trainexport.");
  }
  if (json.at("kind") == "stage") throw ArtifactError(folder + " is a stage, which runs only in Python.");
  if (json.value("onnx", Json()).is_null()) {
    throw ArtifactError(folder + " has no ONNX graphs. Run `trainexport onnx " + folder + "`.");
  }
  Manifest manifest;
  manifest.id = json.at("id");
  require(manifest.id.size() == 64 && manifest.id.find_first_not_of("0123456789abcdef") == std::string::npos,
          "its id is not a digest");
  manifest.weights_file = read_file(json, kWeights);
  manifest.groups = items(json.at("recipe").at("groups")).size();
  read_state(json, manifest);
  for (const auto& [key, entry] : members(json, "packed")) {
    Weight weight = read_packed(key, entry, manifest);
    if (!weight.names.empty()) manifest.weights.push_back(std::move(weight));
  }
  read_entries(folder, json, manifest);
  return manifest;
}

}  // namespace

std::string rate_key(size_t group) { return "optimizer/group" + std::to_string(group) + "/lr"; }

Manifest parse_manifest(const std::string& folder, std::string_view bytes) {
  try {
    require(bytes.size() <= kMaxBytes, "it has more bytes than the limit of " + std::to_string(kMaxBytes));
    return reading_json([&] { return read_manifest(folder, parse_json(bytes)); });
  } catch (const Damage& problem) {
    throw damaged(folder + "/" + kManifest, problem.what());
  }
}

}  // namespace trainexport
