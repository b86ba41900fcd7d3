// The tensors that live between calls, in memory that ONNX Runtime reads and writes directly.
//
// A graph cannot write to its inputs, so each tensor that it changes has two buffers. A call reads one and writes the
// other, and they swap once it has succeeded. A tensor that never changes stays in the mapped weights file.
#pragma once

#include <cstring>
#include <map>
#include <string>

#include "artifact.h"
#include "runtime.h"
#include "tensor.h"

namespace trainexport {

struct Bound {
  Buffer buffer;  // without memory if the data is in the weights file
  const void* data = nullptr;
  ort::Value value;
};

struct Slot {
  const StateInfo* info;
  Bound now;
  Bound next;
};

class State {
 public:
  State(const Artifact& artifact, const ort::Runtime& runtime);

  Slot& slot(const std::string& key) { return slots_.at(key); }
  View view(const std::string& key) const;

  // Where a tensor's first value is. Null stands for zeros.
  const void* initial(const std::string& key) const;

  // Copy in all of these values or, if memory runs out, none. Null stands for zeros.
  void write(const std::map<std::string, const void*>& values);

  // For the scalars that the manifest's reader has checked.
  template <typename T>
  T scalar(const std::string& key) const {
    T value;
    std::memcpy(&value, slots_.at(key).now.data, sizeof value);
    return value;
  }

 private:
  Bound bind(const Type& type, Buffer buffer) const;

  const Artifact& artifact_;
  const ort::Runtime& runtime_;
  std::map<std::string, Slot> slots_;
};

}  // namespace trainexport
