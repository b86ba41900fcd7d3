// The values of a frozen matrix that is stored in fewer bits.
#pragma once

#include "manifest.h"
#include "safetensors.h"
#include "tensor.h"

namespace trainexport {

// The manifest's reader has checked that the parts fit the weight.
Buffer unpack(const Weight& weight, const TensorFile& weights);

}  // namespace trainexport
