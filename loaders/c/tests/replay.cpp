// Replays conformance scripts through the public header: replay SCRATCH SCRIPT_FOLDER...
#include <trainexport.h>

#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <sstream>

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Tensors = std::unique_ptr<trainexport_tensors, decltype(&trainexport_free_tensors)>;

struct Refused : std::runtime_error {
  explicit Refused(trainexport_status status) : std::runtime_error(trainexport_message()), status(status) {}
  trainexport_status status;
};

void check(trainexport_status status) {
  if (status != TRAINEXPORT_OK) throw Refused(status);
}

void expect(bool holds, const std::string& problem) {
  if (!holds) throw std::logic_error(problem);
}

template <typename T>
std::vector<double> numbers_in(const trainexport_tensor& tensor) {
  const T* first = static_cast<const T*>(tensor.data);
  return std::vector<double>(first, first + tensor.bytes / sizeof(T));
}

void expect_close(const std::vector<double>& found, const std::vector<double>& expected, double tolerance,
                  const std::string& name) {
  double largest = 0;
  for (const double each : expected) largest = std::max(largest, std::abs(each));
  expect(found.size() == expected.size(), name + " has another length");
  for (size_t at = 0; at < found.size(); ++at) {
    expect(std::abs(found[at] - expected[at]) <= tolerance * largest,
           name + " has " + std::to_string(found[at]) + " for " + std::to_string(expected[at]));
  }
}

void expect_same(trainexport_tensor found, const trainexport_tensor& expected, double tolerance) {
  if (expected.dtype == TRAINEXPORT_COMPLEX64 && found.dtype == TRAINEXPORT_FLOAT32) {  // as a model's outputs are
    found.dtype = TRAINEXPORT_COMPLEX64;
    found.rank -= 1;
  }
  const std::string name = found.name;
  expect(found.dtype == expected.dtype && found.bytes == expected.bytes, name + " has another type");
  expect(std::equal(found.shape, found.shape + found.rank, expected.shape, expected.shape + expected.rank),
         name + " has another shape");
  if (found.dtype == TRAINEXPORT_FLOAT32 || found.dtype == TRAINEXPORT_COMPLEX64) {
    expect_close(numbers_in<float>(found), numbers_in<float>(expected), tolerance, name);
  } else if (found.dtype == TRAINEXPORT_FLOAT64) {
    expect_close(numbers_in<double>(found), numbers_in<double>(expected), tolerance, name);
  } else {
    expect(std::memcmp(found.data, expected.data, found.bytes) == 0, name + " has other bytes");
  }
}

class Player {
 public:
  Player(fs::path folder, fs::path scratch) : folder_(std::move(folder)), scratch_(std::move(scratch)) {
    trainexport_tensors* read = nullptr;
    check(trainexport_read_tensors((folder_ / "tensors.safetensors").c_str(), &read));
    stored_.reset(read);
  }

  void replay(const Json& call) {
    if (!call.contains("refusal")) return play(call);
    const std::string before = snapshot();
    try {
      play(call);
    } catch (const Refused& refused) {
      const std::string message = refused.what();
      const bool is_input = call["refusal"]["error"] == "InputError";
      expect(refused.status == (is_input ? TRAINEXPORT_INPUT_ERROR : TRAINEXPORT_ARTIFACT_ERROR), message);
      for (const std::string words : call["refusal"]["says"]) expect(message.find(words) != std::string::npos, message);
      return expect(snapshot() == before, "the refusal changed the state");
    }
    expect(false, "it was not refused");
  }

 private:
  const trainexport_tensor& stored(const std::string& key) const {
    return *trainexport_find(stored_->items, stored_->count, key.c_str());
  }

  std::string snapshot() const {
    if (!trainer_) return "";
    check(trainexport_save_checkpoint(trainer_.get(), (scratch_ / "snapshot").c_str(), nullptr));
    std::ostringstream bytes;
    bytes << std::ifstream(scratch_ / "snapshot").rdbuf();
    return bytes.str();
  }

  // A model's outputs go by their positions, and other tensors by their names.
  void compare(const trainexport_tensor* found, size_t count, const Json& call, bool by_name) const {
    const Json expected = call.at("gives").value("tensors", Json::object());
    expect(count == expected.size(), "it gave " + std::to_string(count) + " tensors");
    for (size_t at = 0; at < count; ++at) {
      expect_same(found[at], stored(expected.at(by_name ? found[at].name : std::to_string(at))), call["tolerance"]);
    }
  }

  void compare(const trainexport_result& result, const Json& call) const {
    const Json& gives = call.at("gives");
    for (const auto& [name, found] : {std::pair{"loss", result.loss}, {"grad_norm", result.grad_norm}}) {
      if (!gives.contains(name)) continue;
      if (gives[name].is_null()) {
        expect(!std::isfinite(found), std::string("it gave a ") + name);
      } else {
        expect_close({found}, {gives[name].get<double>()}, call["tolerance"], name);
      }
    }
    expect(gives.value("updated", result.updated) == result.updated, "updated differs");
    expect(gives.value("skipped", result.skipped) == result.skipped, "skipped differs");
    compare(result.outputs, result.output_count, call, call["call"] == "gradients");
  }

  void play(const Json& call) {
    std::vector<trainexport_tensor> given;
    for (const auto& [name, key] : call["tensors"].get_ref<const Json::object_t&>()) {
      given.push_back(stored(key));
      given.back().name = name.c_str();
    }
    const std::map<std::string, decltype(&trainexport_step)> runs = {{"step", trainexport_step},
                                                                     {"evaluate", trainexport_evaluate},
                                                                     {"predict", trainexport_predict},
                                                                     {"gradients", trainexport_gradients}};
    const std::string name = call["call"];
    trainexport_trainer* trainer = trainer_.get();
    trainexport_result result;
    if (runs.count(name)) {
      check(runs.at(name)(trainer, given.data(), given.size(), &result));
      compare(result, call);
    } else if (name == "call") {
      check(trainexport_call(trainer, call["method"].get<std::string>().c_str(), given.data(), given.size(), &result));
      compare(result, call);
    } else if (name == "flush") {
      check(trainexport_flush(trainer, &result));
      compare(result, call);
    } else if (name == "load") {
      const trainexport_options options{call["seed"], false, 0};
      check(trainexport_load((folder_ / call["artifact"]).c_str(), &options, &trainer));
      trainer_.reset(trainer);
    } else if (name == "progress") {
      int64_t updates = 0;
      const double* rates = nullptr;
      size_t count = 0;
      check(trainexport_updates(trainer, &updates));
      check(trainexport_lr(trainer, &rates, &count));
      expect(updates == call["gives"]["updates"], "it has made " + std::to_string(updates) + " updates");
      expect_close({rates, rates + count}, call["gives"]["lr"], call["tolerance"], "lr");
    } else if (name == "set_lr") {
      const std::vector<double> rates = call["lr"];
      check(trainexport_set_lr(trainer, rates.data(), rates.size()));
    } else if (name == "reset_optimizer") {
      check(trainexport_reset_optimizer(trainer));
    } else if (name == "state_dict") {
      trainexport_tensors* made = nullptr;
      check(trainexport_state_dict(trainer, call["trainable"], &made));
      const Tensors weights(made, trainexport_free_tensors);
      compare(weights->items, weights->count, call, true);
    } else if (name == "load_state_dict") {
      check(trainexport_load_state_dict(trainer, given.data(), given.size(), call["strict"]));
    } else if (name == "save_checkpoint") {
      check(trainexport_save_checkpoint(trainer, (scratch_ / call["file"]).c_str(), call["notes"].dump().c_str()));
    } else {
      expect(name == "load_checkpoint", "there is no such call");
      const char* notes = nullptr;
      check(trainexport_load_checkpoint(trainer, ((call["own"] ? scratch_ : folder_) / call["file"]).c_str(), &notes));
      expect(Json::parse(notes) == call.at("gives")["notes"], std::string("it gave the notes ") + notes);
    }
  }

  fs::path folder_, scratch_;
  Tensors stored_{nullptr, trainexport_free_tensors};
  std::unique_ptr<trainexport_trainer, decltype(&trainexport_free)> trainer_{nullptr, trainexport_free};
};

}  // namespace

int main(int argc, char** argv) {
  std::string place;
  int count = 0;
  try {
    for (int at = 2; at < argc; ++at) {
      const fs::path folder = argv[at];
      const Json script = Json::parse(std::ifstream(folder / "script.json"));
      Player player(folder, argv[1] / folder.filename());
      for (const Json& call : script["calls"]) {
        place = folder.string() + ", at " + call.dump();
        player.replay(call);
        ++count;
      }
    }
  } catch (const std::exception& failure) {
    std::cerr << place << ": " << failure.what() << "\n";
    return 1;
  }
  std::cout << count << "\n";
}
