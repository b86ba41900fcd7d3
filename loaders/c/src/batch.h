// Checking a batch against a signature, and wording what a graph's fault says of one.
#pragma once

#include <vector>

#include "errors.h"
#include "manifest.h"
#include "tensor.h"

namespace trainexport {

// The batch in the signature's order. It leaves constraints, and sizes that are expressions, to the graph.
std::vector<View> checked_batch(const Signature& signature, std::vector<View> given);

InputError explain_fault(const Signature& signature, const std::vector<View>& batch, double fault);

}  // namespace trainexport
