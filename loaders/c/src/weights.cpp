#include "weights.h"

#include "checkpoint.h"
#include "errors.h"
#include "packed.h"

namespace trainexport {
namespace {

using Accepted = std::map<const Weight*, const View*>;

void check_type(const Weight& weight, const View& given) {
  const std::string expected = "Expected " + quote(given.name);
  if (given.type.dtype != weight.type.dtype) {
    throw InputError(expected + " to be a tensor of " + weight.type.dtype->name + ", and found one of " +
                     given.type.dtype->name + ".");
  }
  if (given.type.shape != weight.type.shape) {
    throw InputError(expected + " to have shape " + shape_text(weight.type.shape) + ", and found " +
                     shape_text(given.type.shape) + ".");
  }
}

Accepted accepted_weights(const Manifest& manifest, const std::vector<View>& given) {
  std::map<std::string, const Weight*> by_name;
  for (const Weight& weight : manifest.weights) {
    for (const std::string& name : weight.names) by_name[name] = &weight;
  }
  std::vector<std::string> unknown;
  for (const View& view : given) {
    if (!by_name.count(view.name)) unknown.push_back(view.name);
  }
  if (!unknown.empty()) throw InputError("The model has no " + some(unknown) + ".");

  Accepted accepted;
  for (const View& view : given) {
    const Weight* weight = by_name.at(view.name);
    check_type(*weight, view);
    const auto [first, is_new] = accepted.emplace(weight, &view);
    if (!is_new && !same_values(*first->second, view)) {
      throw InputError(some(weight->names) + " are one tied tensor, but were given different values.");
    }
  }
  return accepted;
}

void require_all(const Manifest& manifest, const Accepted& accepted) {
  std::vector<std::string> missing;
  for (const Weight& weight : manifest.weights) {
    if (!accepted.count(&weight)) missing.insert(missing.end(), weight.names.begin(), weight.names.end());
  }
  if (missing.empty()) return;
  throw InputError("The state dict lacks " + some(missing) + ". To load only a part, set strict to false.");
}

}  // namespace

Tensors Weights::state_dict(bool trainable) const {
  Tensors copies;
  for (const Weight& weight : artifact_.manifest.weights) {
    if (trainable && (weight.bits || !artifact_.manifest.state.at(weight.key).written)) continue;
    copies.buffers.push_back(weight.bits ? unpack(weight, artifact_.weights)
                                         : Buffer::copy_of(state_.view(weight.key).bytes()));
    for (const std::string& name : weight.names)
      copies.views.push_back({name, weight.type, copies.buffers.back().data()});
  }
  return copies;
}

bool Weights::holds(const Weight& weight, const View& values) const {
  if (!weight.bits) return same_values(state_.view(weight.key), values);
  return same_values({weight.key, weight.type, unpack(weight, artifact_.weights).data()}, values);
}

void Weights::load_state_dict(const std::vector<View>& given, bool strict) {
  const Accepted accepted = accepted_weights(artifact_.manifest, given);
  if (strict) require_all(artifact_.manifest, accepted);
  std::map<std::string, const void*> values;
  std::set<std::string> replaced = replaced_;
  std::vector<std::string> packed;
  for (const auto& [weight, view] : accepted) {
    const bool is_frozen = weight->bits || !artifact_.manifest.state.at(weight->key).changes;
    if (is_frozen && holds(*weight, *view)) continue;
    if (is_frozen) replaced.insert(weight->key);
    if (weight->bits) packed.push_back(weight->key);
    values[weight->key] = view->data;
  }
  if (!packed.empty()) {
    throw InputError("The artifact stores " + some(packed) + " in fewer bits, and cannot take other values there. " +
                     "Leave the frozen weights out and set strict to false, or build again from a model that has the " +
                     "new ones.");
  }
  state_.write(values);
  replaced_.swap(replaced);
}

void Weights::save_checkpoint(const std::string& path, const std::string& notes) const {
  std::vector<View> tensors;
  for (const auto& [key, info] : artifact_.manifest.state) {
    if (info.changes || replaced_.count(key)) tensors.push_back(state_.view(key));
  }
  replace_file(path, checkpoint_parts(artifact_.manifest, std::move(tensors), notes).all());
}

std::string Weights::load_checkpoint(const std::string& path) {
  const MappedFile mapped(path);
  Checkpoint checkpoint = parse_checkpoint(path, mapped.bytes(), artifact_.manifest);
  std::map<std::string, const void*> values;
  std::set<std::string> replaced;
  for (const std::string& key : replaced_) values[key] = state_.initial(key);
  for (const auto& [key, view] : checkpoint.file.tensors) {
    values[key] = view.data;
    if (!artifact_.manifest.state.at(key).changes) replaced.insert(key);
  }
  state_.write(values);
  replaced_.swap(replaced);
  return std::move(checkpoint.notes);
}

}  // namespace trainexport
