#include "batch.h"

#include <algorithm>

namespace trainexport {
namespace {

// A dimension's size in one batch, and the first tensor that has it.
struct Found {
  const std::string* name;
  int64_t size;
  const std::string* key;
};

std::string usage(const Signature& signature) {
  std::vector<std::string> keys;
  for (const BatchTensor& tensor : signature.tensors) keys.push_back(tensor.key);
  return " The arguments are (" + joined(keys) + ").";
}

std::string wrong_shape(const BatchTensor& expected, const View& given) {
  std::vector<std::string> sizes;
  for (const Size& size : expected.shape) sizes.push_back(size.text);
  return "Expected " + quote(expected.key) + " to have shape [" + joined(sizes) + "], and found " +
         shape_text(given.type.shape) + ".";
}

std::vector<View> in_order(const Signature& signature, std::vector<View> given) {
  for (const View& view : given) {
    const auto is_it = [&](const BatchTensor& tensor) { return tensor.key == view.name; };
    if (std::none_of(signature.tensors.begin(), signature.tensors.end(), is_it)) {
      throw InputError("Found the unknown argument " + quote(view.name) + "." + usage(signature));
    }
  }
  auto place = given.begin();
  for (const BatchTensor& tensor : signature.tensors) {
    const auto found = std::find_if(place, given.end(), [&](const View& view) { return view.name == tensor.key; });
    if (found == given.end()) throw InputError("The argument " + quote(tensor.key) + " is missing." + usage(signature));
    if (found != place) std::iter_swap(place, found);
    ++place;
  }
  return given;
}

const Found* find_dim(const std::vector<Found>& dims, const std::string& name) {
  const auto found = std::find_if(dims.begin(), dims.end(), [&](const Found& dim) { return *dim.name == name; });
  return found == dims.end() ? nullptr : &*found;
}

std::vector<Found> dimensions(const Signature& signature, const std::vector<View>& batch) {
  std::vector<Found> dims;
  for (size_t at = 0; at < batch.size(); ++at) {
    const BatchTensor& expected = signature.tensors[at];
    const Type& type = batch[at].type;
    if (type.dtype != expected.dtype) {
      throw InputError("Expected " + quote(expected.key) + " to be a tensor of " + expected.dtype->name +
                       ", and found one of " + type.dtype->name + ". Convert it first.");
    }
    if (type.shape.size() != expected.shape.size()) throw InputError(wrong_shape(expected, batch[at]));
    for (size_t axis = 0; axis < type.shape.size(); ++axis) {
      const std::string& name = expected.shape[axis].text;
      if (signature.dims.count(name) && !find_dim(dims, name)) dims.push_back({&name, type.shape[axis], &expected.key});
    }
  }
  return dims;
}

void check_range(const Found& found, const Dim& dim) {
  if (found.size >= dim.min && found.size <= dim.max.value_or(found.size)) return;
  const std::string least = std::to_string(dim.min);
  const std::string allowed = dim.max ? "from " + least + " to " + std::to_string(*dim.max) : "at least " + least;
  const std::string note = found.size == 1 && !dim.note.empty() ? " " + dim.note : "";
  throw InputError("Expected " + *found.name + " to be " + allowed + ", and found " + std::to_string(found.size) +
                   " in " + quote(*found.key) + "." + note);
}

void check_shape(const Signature& signature, const BatchTensor& expected, const View& given,
                 const std::vector<Found>& dims) {
  for (size_t axis = 0; axis < expected.shape.size(); ++axis) {
    const Size& size = expected.shape[axis];
    if (size.fixed && *size.fixed != given.type.shape[axis]) {
      throw InputError(wrong_shape(expected, given) +
                       (signature.static_note.empty() ? "" : " " + signature.static_note));
    }
    if (const Found* dim = find_dim(dims, size.text); dim && dim->size != given.type.shape[axis]) {
      throw InputError(wrong_shape(expected, given) + " Here " + size.text + " is " + std::to_string(dim->size) +
                       " in " + quote(*dim->key) + ".");
    }
  }
}

std::string range_of(const View& tensor) {
  double low = tensor.at(0);
  double high = low;
  for (size_t position = 1, count = tensor.type.elements(); position < count; ++position) {
    low = std::min(low, tensor.at(position));
    high = std::max(high, tensor.at(position));
  }
  return "holds values from " + number_text(low) + " to " + number_text(high);
}

}  // namespace

std::vector<View> checked_batch(const Signature& signature, std::vector<View> given) {
  std::vector<View> batch = in_order(signature, std::move(given));
  const std::vector<Found> dims = dimensions(signature, batch);
  for (const Found& dim : dims) check_range(dim, signature.dims.at(*dim.name));
  for (size_t at = 0; at < batch.size(); ++at) check_shape(signature, signature.tensors[at], batch[at], dims);
  return batch;
}

InputError explain_fault(const Signature& signature, const std::vector<View>& batch, double fault) {
  if (!(fault >= 1 && fault <= static_cast<double>(signature.guards.size()))) {
    return InputError("The graph refused this batch. Nothing has changed.");
  }
  const Guard& guard = signature.guards[static_cast<size_t>(fault) - 1];
  std::vector<std::string> seen;
  for (const View& tensor : batch) {
    if (starts_with(guard.problem, kWrongSizes)) {
      seen.push_back(quote(tensor.name) + " has shape " + shape_text(tensor.type.shape));
    } else if (std::count(guard.inputs.begin(), guard.inputs.end(), tensor.name) && tensor.type.elements()) {
      seen.push_back(quote(tensor.name) + " " + range_of(tensor));
    }
  }
  const std::string found = seen.empty() ? "" : " In this batch " + joined(seen, ", and ") + ".";
  return InputError(guard.problem + found + " Nothing has changed.");
}

}  // namespace trainexport
