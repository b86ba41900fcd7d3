// One entry point, ready to call: it checks a batch, runs the ONNX model, and takes on the new state.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "artifact.h"
#include "runtime.h"
#include "state.h"

namespace trainexport {

// What a call gave, besides state.
struct Returned {
  struct Output {
    const Port* port;
    View view;
  };
  std::vector<Output> outputs;
  std::vector<ort::Value> values;  // their memory
  bool wrote_state = false;

  std::optional<double> number(const std::string& role, const std::string& key) const;
};

class Entry {
 public:
  Entry(const Artifact& artifact, const std::string& name, const ort::Runtime& runtime, State& state, int threads);

  // With a seed, the graph draws from that one and not from the state's.
  Returned run(std::vector<View> given, std::optional<int64_t> seed = {});

  // Take on the state that the last run gave. It is apart from that, so that a caller can first do all that may fail.
  void commit() noexcept;

  bool draws() const { return draws_; }

 private:
  ort::Session& session_for(const std::vector<View>& batch);
  void check_types(const ort::Session& session) const;

  const EntryInfo& info_;
  const MappedFile& model_;
  const ort::Runtime& runtime_;
  int threads_;
  bool draws_ = false;
  bool has_small_state_ = true;
  std::vector<const char*> input_names_, output_names_;
  std::vector<Slot*> input_slots_, output_slots_;  // null for a port that is not state
  std::optional<ort::Session> for_small_, for_large_;
};

}  // namespace trainexport
