#include "entry.h"

#include <algorithm>

#include "batch.h"
#include "errors.h"

namespace trainexport {
namespace {

// In elements. For tensors up to this size, waking a second thread costs more than an operator does.
constexpr size_t kSmall = 8192;

bool mentions_memory(const std::string& message) {
  return message.find("alloc") != std::string::npos || message.find("memory") != std::string::npos;
}

}  // namespace

std::optional<double> Returned::number(const std::string& role, const std::string& key) const {
  for (const auto& [port, view] : outputs) {
    if (port->role == role && port->key == key && view.type.elements() == 1) return view.at(0);
  }
  return {};
}

Entry::Entry(const Artifact& artifact, const std::string& name, const ort::Runtime& runtime, State& state, int threads)
    : info_(artifact.manifest.entries.at(name)),
      model_(artifact.models.at(name)),
      runtime_(runtime),
      threads_(threads) {
  for (const Port& port : info_.inputs) {
    Slot* slot = port.role == "state" ? &state.slot(port.key) : nullptr;
    input_names_.push_back(port.name.c_str());
    input_slots_.push_back(slot);
    draws_ |= slot && port.key == kSeed;
    has_small_state_ &= !slot || slot->info->type.elements() <= kSmall;
  }
  for (const Port& port : info_.outputs) {
    output_names_.push_back(port.name.c_str());
    output_slots_.push_back(port.role == "state" ? &state.slot(port.key) : nullptr);
  }
}

void Entry::check_types(const ort::Session& session) const {
  const auto agree = [](const std::map<std::string, Type>& types, const std::vector<Port>& ports,
                        const std::vector<Slot*>& slots) {
    for (size_t at = 0; at < ports.size(); ++at) {
      const auto found = types.find(ports[at].name);
      if (found == types.end() || (slots[at] && !(found->second == ort::as_reals(slots[at]->info->type)))) return false;
    }
    return types.size() == ports.size();
  };
  if (!agree(session.input_types(), info_.inputs, input_slots_) ||
      !agree(session.output_types(), info_.outputs, output_slots_)) {
    throw damaged(model_.path(), "its inputs and outputs are not the manifest's");
  }
}

ort::Session& Entry::session_for(const std::vector<View>& batch) {
  const auto is_small = [](const View& tensor) { return tensor.type.elements() <= kSmall; };
  const bool small = has_small_state_ && std::all_of(batch.begin(), batch.end(), is_small);
  std::optional<ort::Session>& session = small ? for_small_ : for_large_;
  if (session) return *session;
  try {
    ort::Session made(runtime_, model_.bytes(), {small && threads_ == 0 ? 1 : threads_, small});
    model_.release_pages();
    check_types(made);
    return session.emplace(std::move(made));
  } catch (const ort::Failure& failure) {
    if (mentions_memory(failure.what())) throw;
    throw ArtifactError("ONNX Runtime cannot load " + model_.path() + ": " + failure.what());
  }
}

Returned Entry::run(std::vector<View> given, std::optional<int64_t> seed) {
  const std::vector<View> batch = checked_batch(info_.signature, std::move(given));
  ort::Session& session = session_for(batch);

  std::vector<ort::Value> wrapped;
  std::vector<const OrtValue*> inputs(input_slots_.size());
  auto next_tensor = batch.begin();
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Slot* slot = input_slots_[at];
    if (!slot) {
      inputs[at] = wrapped.emplace_back(runtime_.wrap(next_tensor->type, next_tensor->data)).get();
      ++next_tensor;
    } else if (seed && info_.inputs[at].key == kSeed) {
      inputs[at] = wrapped.emplace_back(runtime_.wrap(slot->info->type, &*seed)).get();
    } else {
      inputs[at] = slot->now.value.get();
    }
  }
  std::vector<OrtValue*> outputs(output_slots_.size());
  for (size_t at = 0; at < outputs.size(); ++at) {
    if (output_slots_[at]) outputs[at] = output_slots_[at]->next.value.get();
  }

  Returned returned;
  returned.values.resize(outputs.size());
  try {
    session.run(input_names_, inputs, output_names_, outputs);
  } catch (const ort::Failure& failure) {
    if (mentions_memory(failure.what())) throw;
    throw InputError(std::string("The model failed on this batch: ") + failure.what());
  }
  for (size_t at = 0; at < outputs.size(); ++at) {
    if (!output_slots_[at]) returned.values[at].reset(outputs[at]);
  }
  for (size_t at = 0; at < outputs.size(); ++at) {
    const Port& port = info_.outputs[at];
    if (!output_slots_[at]) returned.outputs.push_back({&port, ort::view_of(port.key, outputs[at])});
    returned.wrote_state |= output_slots_[at] != nullptr;
  }
  if (const double fault = returned.number("fault", "fault").value_or(0); fault != 0) {
    throw explain_fault(info_.signature, batch, fault);
  }
  return returned;
}

void Entry::commit() noexcept {
  for (Slot* slot : output_slots_) {
    if (slot) std::swap(slot->now, slot->next);
  }
}

}  // namespace trainexport
