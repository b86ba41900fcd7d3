// The model's state dict and the checkpoints: the ways in which tensors leave a trainer and come into it.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "artifact.h"
#include "state.h"

namespace trainexport {

class Weights {
 public:
  Weights(const Artifact& artifact, State& state) : artifact_(artifact), state_(state) {}

  Tensors state_dict(bool trainable) const;
  void load_state_dict(const std::vector<View>& given, bool strict);

  void save_checkpoint(const std::string& path, const std::string& notes) const;
  std::string load_checkpoint(const std::string& path);  // returns the notes

 private:
  bool holds(const Weight& weight, const View& values) const;

  const Artifact& artifact_;
  State& state_;
  std::set<std::string> replaced_;  // frozen weights that are no longer the artifact's
};

}  // namespace trainexport
