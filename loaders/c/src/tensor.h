// Dtypes, shapes and the memory of tensors.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "trainexport.h"

namespace trainexport {

struct Dtype {
  trainexport_dtype code;
  const char* name;
  const char* in_safetensors;  // empty where that format has none
  int in_onnx;                 // for a complex number, the type of its two parts
  size_t size;

  bool is_complex() const { return code == TRAINEXPORT_COMPLEX64 || code == TRAINEXPORT_COMPLEX128; }
};

// Each of these gives null for one that it does not know.
const Dtype* dtype_by_code(trainexport_dtype code);
const Dtype* dtype_by_name(const std::string& name);
const Dtype* dtype_in_safetensors(const std::string& name);
const Dtype* dtype_in_onnx(int number);

using Shape = std::vector<int64_t>;
std::string shape_text(const Shape& shape);

struct Type {
  const Dtype* dtype;
  Shape shape;

  // Whether no size is negative, and the count of its bytes cannot overflow. The two below need that.
  bool is_sound() const;
  size_t elements() const;
  size_t bytes() const { return elements() * dtype->size; }

  bool operator==(const Type& other) const { return dtype == other.dtype && shape == other.shape; }
  std::string text() const { return dtype->name + shape_text(shape); }
};

// A tensor in memory that something else owns. It need not be aligned.
struct View {
  std::string name;
  Type type;
  const void* data;

  std::string_view bytes() const { return {static_cast<const char*>(data), type.bytes()}; }

  // The element at a position in row-major order. Of a complex one it is the real part.
  double at(size_t position) const;

  // It points into this view.
  trainexport_tensor for_caller() const;
};

// Throws InputError unless the caller's tensors are whole, and have different names.
std::vector<View> from_caller(const trainexport_tensor* tensors, size_t count);

// Of two tensors of one type. NaN equals NaN.
bool same_values(const View& first, const View& second);

// Round a number to a floating-point dtype, and write it at a position.
void store(float value, const Dtype& dtype, void* data, size_t position);

// Zeros, at an address that ONNX Runtime's kernels like. They take no memory until they are written.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes);
  static Buffer copy_of(std::string_view bytes);

  void* data() const { return start_; }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
  void* start_ = nullptr;
};

// Tensors with their memory. Several may share one buffer.
struct Tensors {
  std::vector<View> views;
  std::vector<Buffer> buffers;
};

}  // namespace trainexport
