#include "state.h"

namespace trainexport {

State::State(const Artifact& artifact, const ort::Runtime& runtime) : artifact_(artifact), runtime_(runtime) {
  for (const auto& [key, info] : artifact.manifest.state) {
    Slot& slot = slots_[key];
    const void* first = initial(key);
    slot.info = &info;
    if (first && !info.changes && reinterpret_cast<uintptr_t>(first) % info.type.dtype->size == 0) {
      slot.now = {Buffer(), first, runtime.wrap(info.type, first)};
    } else {
      slot.now = bind(info.type,
                      first ? Buffer::copy_of(artifact.weights.tensors.at(key).bytes()) : Buffer(info.type.bytes()));
    }
    if (info.written) slot.next = bind(info.type, Buffer(info.type.bytes()));
  }
  artifact.weights_file.release_pages();
}

Bound State::bind(const Type& type, Buffer buffer) const {
  const void* data = buffer.data();
  return {std::move(buffer), data, runtime_.wrap(type, data)};
}

View State::view(const std::string& key) const {
  const Slot& found = slots_.at(key);
  return {key, found.info->type, found.now.data};
}

const void* State::initial(const std::string& key) const {
  return artifact_.manifest.state.at(key).stored ? artifact_.weights.tensors.at(key).data : nullptr;
}

void State::write(const std::map<std::string, const void*>& values) {
  for (const auto& [key, data] : values) {
    Slot& target = slot(key);
    if (!target.now.buffer.data()) target.now = bind(target.info->type, Buffer::copy_of(view(key).bytes()));
  }
  for (const auto& [key, data] : values) {
    const Slot& target = slot(key);
    if (data) {
      std::memcpy(target.now.buffer.data(), data, target.info->type.bytes());
    } else {
      std::memset(target.now.buffer.data(), 0, target.info->type.bytes());
    }
  }
}

}  // namespace trainexport
