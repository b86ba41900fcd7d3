#include "tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>

#include "errors.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are used as the files hold them");

namespace trainexport {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kMaxRank = 64;
constexpr size_t kMaxElements = std::numeric_limits<size_t>::max() >> 8;

const Dtype kDtypes[] = {
    {TRAINEXPORT_BOOL, "bool", "BOOL", 9, 1},
    {TRAINEXPORT_UINT8, "uint8", "U8", 2, 1},
    {TRAINEXPORT_INT8, "int8", "I8", 3, 1},
    {TRAINEXPORT_INT16, "int16", "I16", 5, 2},
    {TRAINEXPORT_INT32, "int32", "I32", 6, 4},
    {TRAINEXPORT_INT64, "int64", "I64", 7, 8},
    {TRAINEXPORT_FLOAT16, "float16", "F16", 10, 2},
    {TRAINEXPORT_BFLOAT16, "bfloat16", "BF16", 16, 2},
    {TRAINEXPORT_FLOAT32, "float32", "F32", 1, 4},
    {TRAINEXPORT_FLOAT64, "float64", "F64", 11, 8},
    {TRAINEXPORT_COMPLEX64, "complex64", "C64", 1, 8},
    {TRAINEXPORT_COMPLEX128, "complex128", "", 11, 16},
};

template <typename Test>
const Dtype* first_dtype(Test test) {
  const Dtype* found = std::find_if(std::begin(kDtypes), std::end(kDtypes), test);
  return found == std::end(kDtypes) ? nullptr : found;
}

template <typename T>
T read(const void* data, size_t position) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + position * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void write(T value, void* data, size_t position) {
  std::memcpy(static_cast<char*>(data) + position * sizeof(T), &value, sizeof(T));
}

float from_float16(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits & 0x8000 ? -size : size;
}

uint16_t to_float16(float value) {
  if (std::isnan(value)) return 0x7E00;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::fabs(value);
  if (size >= 65520) return static_cast<uint16_t>(sign | 0x7C00);
  const int exponent = std::max(std::ilogb(size), -14);
  // The leading bit of the digits adds one to the exponent's field, and so does a rounding that carries.
  const auto digits = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return static_cast<uint16_t>(sign | (((exponent + 14) << 10) + digits));
}

float from_bfloat16(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  return read<float>(&wide, 0);
}

uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = read<uint32_t>(&value, 0);
  const uint32_t is_odd = (bits >> 16) & 1;
  return static_cast<uint16_t>((bits + 0x7FFF + is_odd) >> 16);
}

View checked_view(const trainexport_tensor& tensor) {
  if (!tensor.name) throw InputError("Expected each tensor to have a name, and found NULL.");
  const auto refuse = [&](const std::string& problem) {
    throw InputError("Expected " + quote(tensor.name) + " to have " + problem + ".");
  };
  const Dtype* dtype = dtype_by_code(tensor.dtype);
  if (!dtype) refuse("one of the header's dtypes, and found " + std::to_string(tensor.dtype));
  if (tensor.rank > kMaxRank || (tensor.rank && !tensor.shape)) refuse("a shape of at most 64 sizes");
  Type type{dtype, Shape(tensor.shape, tensor.shape + tensor.rank)};
  if (!type.is_sound()) refuse("sizes that are neither negative nor huge, and found " + shape_text(type.shape));
  if (tensor.bytes != type.bytes()) {
    refuse(std::to_string(type.bytes()) + " bytes for " + type.text() + ", and found " + std::to_string(tensor.bytes));
  }
  if (tensor.bytes && !tensor.data) refuse("data, and found NULL");
  const auto* bytes = static_cast<const uint8_t*>(tensor.data);
  if (tensor.dtype == TRAINEXPORT_BOOL && std::any_of(bytes, bytes + tensor.bytes, [](int byte) { return byte > 1; })) {
    refuse("only 0 and 1 as its bools");  // ONNX Runtime would compute with any other byte as a number
  }
  return {tensor.name, std::move(type), tensor.bytes ? tensor.data : ""};
}

}  // namespace

const Dtype* dtype_by_code(trainexport_dtype code) {
  return first_dtype([&](const Dtype& each) { return each.code == code; });
}

const Dtype* dtype_by_name(const std::string& name) {
  return first_dtype([&](const Dtype& each) { return each.name == name; });
}

const Dtype* dtype_in_safetensors(const std::string& name) {
  return first_dtype([&](const Dtype& each) { return !name.empty() && each.in_safetensors == name; });
}

const Dtype* dtype_in_onnx(int number) {
  return first_dtype([&](const Dtype& each) { return each.in_onnx == number; });
}

std::string shape_text(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return "[" + joined(sizes) + "]";
}

bool Type::is_sound() const {
  uint64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || static_cast<uint64_t>(size) > kMaxElements / count) return false;
    count *= std::max<uint64_t>(size, 1);
  }
  return shape.size() <= kMaxRank;
}

size_t Type::elements() const {
  size_t count = 1;
  for (const int64_t size : shape) count *= static_cast<size_t>(size);
  return count;
}

double View::at(size_t position) const {
  switch (type.dtype->code) {
    case TRAINEXPORT_BOOL:
    case TRAINEXPORT_UINT8: return read<uint8_t>(data, position);
    case TRAINEXPORT_INT8: return read<int8_t>(data, position);
    case TRAINEXPORT_INT16: return read<int16_t>(data, position);
    case TRAINEXPORT_INT32: return read<int32_t>(data, position);
    case TRAINEXPORT_INT64: return static_cast<double>(read<int64_t>(data, position));
    case TRAINEXPORT_FLOAT16: return from_float16(read<uint16_t>(data, position));
    case TRAINEXPORT_BFLOAT16: return from_bfloat16(read<uint16_t>(data, position));
    case TRAINEXPORT_FLOAT32: return read<float>(data, position);
    case TRAINEXPORT_FLOAT64: return read<double>(data, position);
    case TRAINEXPORT_COMPLEX64: return read<float>(data, 2 * position);
    default: return read<double>(data, 2 * position);
  }
}

trainexport_tensor View::for_caller() const {
  return {name.c_str(), type.dtype->code, type.shape.size(), type.shape.data(), data, type.bytes()};
}

std::vector<View> from_caller(const trainexport_tensor* tensors, size_t count) {
  if (count && !tensors) throw InputError("Expected an array of tensors, and found NULL.");
  std::vector<View> views;
  std::set<std::string_view> names;
  for (size_t at = 0; at < count; ++at) {
    views.push_back(checked_view(tensors[at]));
    if (!names.insert(tensors[at].name).second) throw InputError(quote(tensors[at].name) + " was given twice.");
  }
  return views;
}

bool same_values(const View& first, const View& second) {
  if (first.bytes() == second.bytes()) return true;
  if (!starts_with(first.type.dtype->name, "float") && first.type.dtype->code != TRAINEXPORT_BFLOAT16) return false;
  for (size_t position = 0, count = first.type.elements(); position < count; ++position) {
    const double one = first.at(position);
    const double other = second.at(position);
    if (one != other && !(std::isnan(one) && std::isnan(other))) return false;
  }
  return true;
}

void store(float value, const Dtype& dtype, void* data, size_t position) {
  switch (dtype.code) {
    case TRAINEXPORT_FLOAT16: return write(to_float16(value), data, position);
    case TRAINEXPORT_BFLOAT16: return write(to_bfloat16(value), data, position);
    case TRAINEXPORT_FLOAT32: return write(value, data, position);
    case TRAINEXPORT_FLOAT64: return write(double{value}, data, position);
    default: throw std::logic_error(std::string(dtype.name) + " is not a floating-point dtype");
  }
}

Buffer::Buffer(size_t bytes) : memory_(std::calloc(bytes + kAlignment, 1)), start_(memory_.get()) {
  size_t room = bytes + kAlignment;
  if (!start_ || !std::align(kAlignment, bytes, start_, room)) throw std::bad_alloc();
}

Buffer Buffer::copy_of(std::string_view bytes) {
  Buffer copy(bytes.size());
  bytes.copy(static_cast<char*>(copy.data()), bytes.size());
  return copy;
}

}  // namespace trainexport
