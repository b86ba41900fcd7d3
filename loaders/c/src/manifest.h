// What a loader needs of manifest.json. docs/format.md and the schemas explain each field.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensor.h"

namespace trainexport {

constexpr const char* kManifest = "manifest.json";
constexpr const char* kWeights = "weights.safetensors";
constexpr const char* kSeed = "random/seed";
constexpr const char* kCounter = "random/counter";
constexpr const char* kUpdates = "optimizer/updates";
constexpr const char* kMethod = "call_";  // the entry point of a method is this and the method's name
constexpr const char* kWrongSizes = "The model does not take these sizes:";  // how a guard on sizes starts

std::string rate_key(size_t group);

struct StateInfo {
  Type type;
  bool stored;
  bool written;
  bool changes;   // whether every checkpoint holds it
  bool restarts;  // whether a reset of the optimizer puts it back
  std::string reached;
};

// A tensor of the model's state dict. One with bits is packed: it is not state itself, but its parts are.
struct Weight {
  std::string key;
  Type type;
  std::vector<std::string> names;
  int bits = 0;

  std::string part(const std::string& name) const { return "packed/" + name + "/" + key; }
};

// A fixed size, or else the name of a dimension or an expression.
struct Size {
  std::optional<int64_t> fixed;
  std::string text;
};

struct BatchTensor {
  std::string key;
  const Dtype* dtype;
  std::vector<Size> shape;
};

struct Dim {
  int64_t min;
  std::optional<int64_t> max;
  std::string note;
};

struct Guard {
  std::string problem;
  std::vector<std::string> inputs;
};

struct Signature {
  std::vector<BatchTensor> tensors;
  std::map<std::string, Dim> dims;
  std::vector<Guard> guards;
  std::string static_note;
};

struct File {
  std::string name;
  uint64_t size;
  std::string sha256;
};

struct Port {
  std::string name;
  std::string role;
  std::string key;
};

struct EntryInfo {
  File file;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  Signature signature;  // for flush, it has only the guards
};

struct Manifest {
  std::string id;
  File weights_file;
  std::map<std::string, StateInfo> state;
  std::vector<Weight> weights;
  std::map<std::string, EntryInfo> entries;
  std::map<std::string, std::string> unavailable;
  size_t groups = 0;
};

// Throws ArtifactError unless it is consistent, and of an artifact that this library can train.
Manifest parse_manifest(const std::string& folder, std::string_view bytes);

}  // namespace trainexport
