// The errors that the library raises on purpose, and help with wording them.
#pragma once

#include <array>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "trainexport.h"

namespace trainexport {

struct Error : std::runtime_error {
  Error(trainexport_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  trainexport_status status;
};

struct InputError : Error {
  explicit InputError(const std::string& message) : Error(TRAINEXPORT_INPUT_ERROR, message) {}
};

struct ArtifactError : Error {
  explicit ArtifactError(const std::string& message) : Error(TRAINEXPORT_ARTIFACT_ERROR, message) {}
};

// What is wrong inside a file. Its reader's caller knows which file that is, and makes an ArtifactError of it.
struct Damage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const std::string& problem) {
  if (!holds) throw Damage(problem);
}

inline ArtifactError damaged(const std::string& path, const std::string& problem) {
  return ArtifactError(path + ": " + problem + ". Copy or build the artifact again.");
}

inline std::string quote(const std::string& name) { return "'" + name + "'"; }

inline std::string joined(const std::vector<std::string>& parts, const std::string& between = ", ") {
  std::string text;
  for (size_t at = 0; at < parts.size(); ++at) text += (at ? between : "") + parts[at];
  return text;
}

// The first few names, quoted, and how many more there are.
inline std::string some(const std::vector<std::string>& names, size_t limit = 5) {
  std::vector<std::string> shown;
  for (size_t at = 0; at < names.size() && at < limit; ++at) shown.push_back(quote(names[at]));
  return joined(shown) + (names.size() > limit ? " and " + std::to_string(names.size() - limit) + " more" : "");
}

inline std::string number_text(double number) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g", number);
  return text.data();
}

inline bool starts_with(const std::string& text, const std::string& start) { return text.rfind(start, 0) == 0; }

}  // namespace trainexport
