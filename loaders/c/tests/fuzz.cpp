// libFuzzer's target for the readers. An input is a manifest, or else a safetensors file that may be a checkpoint.
// Only an ArtifactError may come out of them, and all that they accept must be safe to use.
#include "batch.h"
#include "checkpoint.h"
#include "packed.h"
#include "sha256.h"

namespace {

using namespace trainexport;

constexpr size_t kMostBytes = 1 << 20;

void unpack_all(const Manifest& manifest) {
  TensorFile file("weights", std::string_view("\2\0\0\0\0\0\0\0{}", 10));
  std::vector<std::vector<char>> memory;  // of the exact sizes, so that AddressSanitizer sees any read beyond them
  for (const auto& [key, info] : manifest.state) {
    if (info.type.bytes() > kMostBytes) return;
    file.tensors.emplace(key, View{key, info.type, memory.emplace_back(info.type.bytes(), 0x3B).data()});
  }
  for (const Weight& weight : manifest.weights) {
    if (weight.bits) unpack(weight, file);
  }
}

void check_a_batch(const Signature& signature) {
  std::vector<View> batch;
  for (const BatchTensor& tensor : signature.tensors) {
    Shape shape;
    for (const Size& size : tensor.shape) shape.push_back(size.fixed.value_or(4));
    batch.push_back({tensor.key, {tensor.dtype, shape}, nullptr});
  }
  try {
    checked_batch(signature, batch);
  } catch (const InputError& refusal) {
    if (!*refusal.what()) std::abort();
  }
}

void read(std::string_view bytes) {
  if (bytes.substr(0, 1) == "{") {
    const Manifest manifest = parse_manifest("artifact", bytes);
    unpack_all(manifest);
    for (const auto& [name, entry] : manifest.entries) check_a_batch(entry.signature);
    return;
  }
  for (const auto& [name, view] : TensorFile("file", bytes).tensors)
    sha256({view.bytes().substr(view.type.bytes() / 2)});
  parse_checkpoint("file", bytes, Manifest());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    read({reinterpret_cast<const char*>(data), size});
  } catch (const ArtifactError& refusal) {
    if (!*refusal.what()) std::abort();
  }
  return 0;
}
