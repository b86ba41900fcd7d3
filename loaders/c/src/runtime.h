// The few parts of ONNX Runtime's C API that a trainer needs.
#pragma once

#include <onnxruntime_c_api.h>

#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "tensor.h"

namespace trainexport::ort {

// ONNX Runtime's own message.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Release {
  void operator()(OrtEnv* owned) const;
  void operator()(OrtMemoryInfo* owned) const;
  void operator()(OrtSession* owned) const;
  void operator()(OrtSessionOptions* owned) const;
  void operator()(OrtTensorTypeAndShapeInfo* owned) const;
  void operator()(OrtTypeInfo* owned) const;
  void operator()(OrtValue* owned) const;
};

template <typename T>
using Owned = std::unique_ptr<T, Release>;
using Value = Owned<OrtValue>;

// As a model takes it. A complex tensor is a real one with a further last axis of 2.
Type as_reals(Type type);

View view_of(const std::string& name, OrtValue* value);

class Runtime {
 public:
  Runtime();

  // A value on the given memory, which must outlast it.
  Value wrap(const Type& type, const void* data) const;
  const OrtEnv* environment() const { return environment_.get(); }

 private:
  Owned<OrtEnv> environment_;
  Owned<OrtMemoryInfo> memory_;
};

struct Tuning {
  int threads;        // 0 leaves it to ONNX Runtime
  bool keeps_memory;  // whether it may hold on to memory for the next value of the same shape, or the next run
};

class Session {
 public:
  Session(const Runtime& runtime, std::string_view model, const Tuning& tuning);

  // By name. A dynamic size is -1.
  std::map<std::string, Type> input_types() const;
  std::map<std::string, Type> output_types() const;

  // An output that is null gets a new value, which the caller then owns. Any other is written in place.
  void run(const std::vector<const char*>& input_names, const std::vector<const OrtValue*>& inputs,
           const std::vector<const char*>& output_names, std::vector<OrtValue*>& outputs);

 private:
  Owned<OrtSession> session_;
};

}  // namespace trainexport::ort
