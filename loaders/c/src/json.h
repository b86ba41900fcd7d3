// Reading JSON from a file that may be damaged. Each of these throws Damage or one of the JSON library's errors.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "errors.h"
#include "tensor.h"

namespace trainexport {

using Json = nlohmann::ordered_json;

// The library copies and prints a value by recursion, so the depth has a limit.
inline Json parse_json(std::string_view text) {
  return Json::parse(text, [](int depth, Json::parse_event_t, const Json&) {
    if (depth > 200) throw Damage("it is nested too deeply");
    return true;
  });
}

inline const Json::object_t& members(const Json& object) { return object.get_ref<const Json::object_t&>(); }
inline const Json::array_t& items(const Json& array) { return array.get_ref<const Json::array_t&>(); }

// The same for a field that is left out when it is empty.
inline const Json::object_t& members(const Json& owner, const char* field) {
  static const Json::object_t none;
  return owner.contains(field) ? members(owner.at(field)) : none;
}

inline const Json::array_t& items(const Json& owner, const char* field) {
  static const Json::array_t none;
  return owner.contains(field) ? items(owner.at(field)) : none;
}

inline int64_t count_of(const Json& number) {
  if (!number.is_number_unsigned() || number.get<uint64_t>() > INT64_MAX) throw Damage("a size is not a count");
  return number.get<int64_t>();
}

inline Type type_of(const std::string& name, const Dtype* dtype, const Json& shape) {
  Type type{dtype, {}};
  for (const Json& size : items(shape)) type.shape.push_back(count_of(size));
  require(dtype, quote(name) + " has an unknown dtype");
  require(type.is_sound(), quote(name) + " is too large");
  return type;
}

// What read() returns, where the JSON library's errors become Damage too.
template <typename Read>
auto reading_json(Read read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    const std::string text = error.what();
    throw Damage("it is not valid: " + text.substr(text.find("] ") + 2, 200));
  }
}

}  // namespace trainexport
