#include "trainer.h"

#include <cmath>
#include <random>

#include "errors.h"

namespace trainexport {
namespace {

constexpr uint64_t kEvaluationStride = 0xD1B54A32D192ED03;  // as docs/format.md gives it

int64_t seed_from_system() {
  std::random_device device;
  return std::uniform_int_distribution<int64_t>(INT64_MIN, INT64_MAX)(device);
}

trainexport_result numbers_of(const Returned& returned) {
  trainexport_result result{};
  result.loss = returned.number("loss", "loss").value_or(NAN);
  result.skipped = returned.number("metric", "skipped").value_or(0) != 0;
  result.updated = returned.number("metric", "updated").value_or(returned.wrote_state && !result.skipped) != 0;
  result.grad_norm = result.updated || result.skipped ? returned.number("metric", "grad_norm").value_or(NAN) : NAN;
  return result;
}

// As in eager, a parameter has no gradient if the batch takes a branch that does not use it.
bool is_reached(const Manifest& manifest, const Returned& returned, const std::string& key) {
  const auto state = manifest.state.find(key);
  return state != manifest.state.end() && returned.number("gradient", state->second.reached).value_or(1) != 0;
}

}  // namespace

Trainer::Trainer(const std::string& folder, const trainexport_options& options)
    : artifact_(folder), state_(artifact_, runtime_), weights_(artifact_, state_), threads_(options.threads) {
  if (threads_ < 0)
    throw InputError("Expected threads not to be negative, and found " + std::to_string(threads_) + ".");
  const int64_t seed = options.seed_from_system ? seed_from_system() : options.seed;
  state_.write({{kSeed, &seed}});
}

Entry& Trainer::entry(const std::string& name) {
  if (!artifact_.manifest.entries.count(name)) {
    const auto why = artifact_.manifest.unavailable.find(name);
    const bool is_known = why != artifact_.manifest.unavailable.end();
    throw ArtifactError(artifact_.folder + " cannot " + name + ": " +
                        (is_known ? why->second : "it has no such graph."));
  }
  return entries_.try_emplace(name, artifact_, name, runtime_, state_, threads_).first->second;
}

// These calls write no state, so each gets a seed of its own. A resumed run then draws as one that never stopped.
int64_t Trainer::next_evaluation_seed() {
  if (const auto counter = state_.scalar<int64_t>(kCounter); counter != evaluated_at_) {
    evaluated_at_ = counter;
    evaluations_ = 0;
  }
  return static_cast<int64_t>(state_.scalar<uint64_t>(kSeed) + ++evaluations_ * kEvaluationStride);
}

trainexport_result Trainer::run(const std::string& name, std::vector<View> batch) {
  Entry& chosen = entry(name);
  std::optional<int64_t> seed;
  if (chosen.draws() && (name == "evaluate" || name == "predict")) seed = next_evaluation_seed();
  Returned returned = chosen.run(std::move(batch), seed);

  std::vector<trainexport_tensor> outputs;
  for (const auto& [port, view] : returned.outputs) {
    const bool is_gradient = port->role == "gradient" && is_reached(artifact_.manifest, returned, port->key);
    if (name == "gradients" ? is_gradient : port->role == "output") outputs.push_back(view.for_caller());
  }
  trainexport_result result = numbers_of(returned);
  chosen.commit();
  returned_ = std::move(returned);
  outputs_ = std::move(outputs);
  result.outputs = outputs_.data();
  result.output_count = outputs_.size();
  return result;
}

trainexport_result Trainer::call(const std::string& method, std::vector<View> batch) {
  if (artifact_.manifest.entries.count(kMethod + method)) return run(kMethod + method, std::move(batch));
  std::vector<std::string> methods;
  for (const auto& [name, info] : artifact_.manifest.entries) {
    if (starts_with(name, kMethod)) methods.push_back(name.substr(std::strlen(kMethod)));
  }
  const std::string known = methods.empty() ? "It was built without methods." : "It has " + some(methods, 20) + ".";
  throw InputError("The artifact has no method " + quote(method) + ". " + known);
}

trainexport_result Trainer::flush() {
  return artifact_.manifest.entries.count("flush") ? run("flush", {}) : numbers_of(Returned());
}

const std::vector<double>& Trainer::rates() {
  rates_.resize(artifact_.manifest.groups);
  for (size_t group = 0; group < rates_.size(); ++group) rates_[group] = state_.scalar<double>(rate_key(group));
  return rates_;
}

void Trainer::set_rates(const std::vector<double>& rates) {
  const size_t groups = artifact_.manifest.groups;
  for (const double rate : rates) {
    if (std::isfinite(rate) && rate >= 0) continue;
    throw InputError("Expected a learning rate to be a finite number that is not negative, and found " +
                     number_text(rate) + ".");
  }
  if (rates.size() != 1 && rates.size() != groups) {
    throw InputError("Expected one learning rate, or one for each of " + std::to_string(groups) +
                     " groups, and found " + std::to_string(rates.size()) + ".");
  }
  std::map<std::string, const void*> values;
  for (size_t group = 0; group < groups; ++group) values[rate_key(group)] = &rates[rates.size() == 1 ? 0 : group];
  state_.write(values);
}

void Trainer::reset_optimizer() {
  std::map<std::string, const void*> values;
  for (const auto& [key, info] : artifact_.manifest.state) {
    if (info.restarts) values[key] = state_.initial(key);
  }
  state_.write(values);
}

const std::string& Trainer::load_checkpoint(const std::string& path) {
  notes_ = weights_.load_checkpoint(path);
  evaluations_ = 0;
  return notes_;
}

}  // namespace trainexport
