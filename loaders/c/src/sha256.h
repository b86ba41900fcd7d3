#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace trainexport {

// The digest of the parts, one after another, in hexadecimal.
std::string sha256(const std::vector<std::string_view>& parts);

}  // namespace trainexport
