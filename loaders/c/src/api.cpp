// The functions of trainexport.h. No exception gets past them.
#include <array>
#include <cstring>
#include <memory>
#include <new>

#include "errors.h"
#include "files.h"
#include "safetensors.h"
#include "trainer.h"
#include "trainexport.h"

using namespace trainexport;

struct trainexport_trainer : Trainer {
  using Trainer::Trainer;
};

namespace {

// Of a fixed size, so that reporting an error needs no memory.
thread_local std::array<char, 2048> last_message;

// Names from files stay text: no control character reaches a terminal.
trainexport_status report(trainexport_status status, std::string_view message) noexcept {
  size_t length = std::min(message.size(), last_message.size() - 1);
  while (length > 0 && length < message.size() && (message[length] & 0xC0) == 0x80) --length;  // a whole character
  for (size_t at = 0; at < length; ++at) {
    const auto byte = static_cast<unsigned char>(message[at]);
    last_message[at] = byte < ' ' || byte == 0x7F ? '?' : message[at];
  }
  last_message[length] = '\0';
  return status;
}

template <typename Action>
trainexport_status guarded(Action action) noexcept {
  try {
    action();
    return report(TRAINEXPORT_OK, "");
  } catch (const Error& error) {
    return report(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return report(TRAINEXPORT_SYSTEM_ERROR, "Memory ran out. Nothing has changed.");
  } catch (const std::exception& error) {
    return report(TRAINEXPORT_SYSTEM_ERROR, error.what());
  } catch (...) {
    return report(TRAINEXPORT_SYSTEM_ERROR, "An unknown exception was thrown.");
  }
}

template <typename T>
T* given(T* pointer, const char* what) {
  if (!pointer) throw InputError(std::string("Expected ") + what + ", and found NULL.");
  return pointer;
}

// Where a call puts what it makes. It holds NULL if the call fails.
template <typename T>
T*& place_for(T** place) {
  return *given(place, "a place for the result") = nullptr;
}

template <typename Action>
trainexport_status with_trainer(trainexport_trainer* trainer, Action action) noexcept {
  return guarded([&] { action(*given(trainer, "a trainer")); });
}

template <typename Action>
trainexport_status with_result(trainexport_trainer* trainer, trainexport_result* result, Action action) noexcept {
  return with_trainer(trainer, [&](Trainer& own) {
    const trainexport_result found = action(own);
    if (result) *result = found;
  });
}

trainexport_status run(const char* entry, trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                       trainexport_result* result) noexcept {
  return with_result(trainer, result, [&](Trainer& own) { return own.run(entry, from_caller(batch, count)); });
}

struct CallersTensors : trainexport_tensors {
  explicit CallersTensors(Tensors tensors) : trainexport_tensors{}, owned(std::move(tensors)) {
    for (const View& view : owned.views) listed.push_back(view.for_caller());
    items = listed.data();
    count = listed.size();
  }

  Tensors owned;
  std::vector<trainexport_tensor> listed;
};

}  // namespace

const char* trainexport_message(void) { return last_message.data(); }

void trainexport_free_tensors(trainexport_tensors* tensors) { delete static_cast<CallersTensors*>(tensors); }

const trainexport_tensor* trainexport_find(const trainexport_tensor* tensors, size_t count, const char* name) {
  for (size_t at = 0; tensors && name && at < count; ++at) {
    if (tensors[at].name && std::strcmp(tensors[at].name, name) == 0) return &tensors[at];
  }
  return nullptr;
}

trainexport_status trainexport_read_tensors(const char* path, trainexport_tensors** tensors) {
  return guarded([&] {
    trainexport_tensors*& made = place_for(tensors);
    const MappedFile mapped(given(path, "a path"));
    const TensorFile file(path, mapped.bytes());
    Tensors copies;
    for (const auto& [name, view] : file.tensors) {
      copies.views.push_back({name, view.type, copies.buffers.emplace_back(Buffer::copy_of(view.bytes())).data()});
    }
    made = new CallersTensors(std::move(copies));
  });
}

trainexport_status trainexport_write_tensors(const char* path, const trainexport_tensor* tensors, size_t count) {
  return guarded([&] {
    replace_file(given(path, "a path"), FileParts(from_caller(tensors, count), {{"format", "pt"}}).all());
  });
}

trainexport_status trainexport_load(const char* folder, const trainexport_options* options,
                                    trainexport_trainer** trainer) {
  return guarded([&] {
    trainexport_trainer*& made = place_for(trainer);
    made =
        new trainexport_trainer(given(folder, "the path of an artifact"), options ? *options : trainexport_options{});
  });
}

void trainexport_free(trainexport_trainer* trainer) { delete trainer; }

trainexport_status trainexport_step(trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                                    trainexport_result* result) {
  return run("step", trainer, batch, count, result);
}

trainexport_status trainexport_evaluate(trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                                        trainexport_result* result) {
  return run("evaluate", trainer, batch, count, result);
}

trainexport_status trainexport_predict(trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                                       trainexport_result* result) {
  return run("predict", trainer, batch, count, result);
}

trainexport_status trainexport_gradients(trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                                         trainexport_result* result) {
  return run("gradients", trainer, batch, count, result);
}

trainexport_status trainexport_call(trainexport_trainer* trainer, const char* method, const trainexport_tensor* batch,
                                    size_t count, trainexport_result* result) {
  return with_result(trainer, result, [&](Trainer& own) {
    return own.call(given(method, "the name of a method"), from_caller(batch, count));
  });
}

trainexport_status trainexport_flush(trainexport_trainer* trainer, trainexport_result* result) {
  return with_result(trainer, result, [](Trainer& own) { return own.flush(); });
}

trainexport_status trainexport_updates(trainexport_trainer* trainer, int64_t* updates) {
  return with_trainer(trainer, [&](Trainer& own) { *given(updates, "a place for the result") = own.updates(); });
}

trainexport_status trainexport_lr(trainexport_trainer* trainer, const double** rates, size_t* count) {
  return with_trainer(trainer, [&](Trainer& own) {
    const std::vector<double>& found = own.rates();
    place_for(rates) = found.data();
    *given(count, "a place for the count") = found.size();
  });
}

trainexport_status trainexport_set_lr(trainexport_trainer* trainer, const double* rates, size_t count) {
  return with_trainer(trainer, [&](Trainer& own) {
    if (count) given(rates, "an array of rates");
    own.set_rates(std::vector<double>(rates, rates + count));
  });
}

trainexport_status trainexport_reset_optimizer(trainexport_trainer* trainer) {
  return with_trainer(trainer, [](Trainer& own) { own.reset_optimizer(); });
}

trainexport_status trainexport_state_dict(trainexport_trainer* trainer, bool trainable, trainexport_tensors** weights) {
  return guarded([&] {
    trainexport_tensors*& made = place_for(weights);
    made = new CallersTensors(given(trainer, "a trainer")->weights().state_dict(trainable));
  });
}

trainexport_status trainexport_load_state_dict(trainexport_trainer* trainer, const trainexport_tensor* weights,
                                               size_t count, bool strict) {
  return with_trainer(trainer,
                      [&](Trainer& own) { own.weights().load_state_dict(from_caller(weights, count), strict); });
}

trainexport_status trainexport_save_checkpoint(trainexport_trainer* trainer, const char* path, const char* notes) {
  return with_trainer(
      trainer, [&](Trainer& own) { own.weights().save_checkpoint(given(path, "a path"), notes ? notes : "{}"); });
}

trainexport_status trainexport_load_checkpoint(trainexport_trainer* trainer, const char* path, const char** notes) {
  return with_trainer(trainer, [&](Trainer& own) {
    const std::string& found = own.load_checkpoint(given(path, "a path"));
    if (notes) *notes = found.c_str();
  });
}
