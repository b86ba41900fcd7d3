#include "packed.h"

namespace trainexport {

Buffer unpack(const Weight& weight, const TensorFile& weights) {
  Buffer values(weight.type.bytes());
  const Dtype& dtype = *weight.type.dtype;
  const View& codes = weights.tensors.at(weight.part("codes"));
  const size_t count = weight.type.elements();
  if (weight.bits == 16) {
    for (size_t at = 0; at < count; ++at) store(static_cast<float>(codes.at(at)), dtype, values.data(), at);
    return values;
  }
  const View& scales = weights.tensors.at(weight.part("scales"));
  const View& minimums = weights.tensors.at(weight.part("minimums"));
  const size_t rows = weight.type.shape[0];
  const size_t columns = count / rows;
  const size_t row_bytes = codes.type.shape[1];
  const size_t groups = scales.type.shape[1];
  const size_t group_size = row_bytes * (8 / weight.bits) / groups;
  for (size_t row = 0; row < rows; ++row) {
    const uint8_t* bytes = static_cast<const uint8_t*>(codes.data) + row * row_bytes;
    for (size_t group = 0; group < groups; ++group) {
      const auto scale = static_cast<float>(scales.at(row * groups + group));
      const auto minimum = static_cast<float>(minimums.at(row * groups + group));
      for (size_t column = group * group_size; column < (group + 1) * group_size && column < columns; ++column) {
        // With 4 bits, the low halves of the bytes hold the first half of a row, and the high halves the rest.
        int code = bytes[column % row_bytes];
        if (weight.bits == 4) code = column < row_bytes ? code & 15 : code >> 4;
        store(static_cast<float>(code) * scale + minimum, dtype, values.data(), row * columns + column);
      }
    }
  }
  return values;
}

}  // namespace trainexport
