// An artifact's state on ONNX Runtime, and the calls that run on it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "artifact.h"
#include "entry.h"
#include "state.h"
#include "weights.h"

namespace trainexport {

class Trainer {
 public:
  Trainer(const std::string& folder, const trainexport_options& options);

  // The result's outputs last until the next run has ended.
  trainexport_result run(const std::string& name, std::vector<View> batch);
  trainexport_result call(const std::string& method, std::vector<View> batch);
  trainexport_result flush();

  int64_t updates() const { return state_.scalar<int64_t>(kUpdates); }
  const std::vector<double>& rates();
  void set_rates(const std::vector<double>& rates);
  void reset_optimizer();

  Weights& weights() { return weights_; }
  const std::string& load_checkpoint(const std::string& path);

 private:
  Entry& entry(const std::string& name);
  int64_t next_evaluation_seed();

  Artifact artifact_;
  ort::Runtime runtime_;
  State state_;
  Weights weights_;
  int threads_;
  std::map<std::string, Entry> entries_;

  uint64_t evaluations_ = 0;  // since the last step or checkpoint load
  int64_t evaluated_at_ = 0;  // the random counter then

  // What the caller has pointers into.
  Returned returned_;
  std::vector<trainexport_tensor> outputs_;
  std::vector<double> rates_;
  std::string notes_;
};

}  // namespace trainexport
