// Compiled once for each instruction set. The build sets SHARDWALK_SET and SHARDWALK_LANES.
#include "dot_rows.h"
#include "least_squares.h"
#include "product.h"
#include "row_steps.h"
#include "skip_gram.h"

#define SHARDWALK_QUOTE(name) #name
#define SHARDWALK_NAME(name) SHARDWALK_QUOTE(name)

namespace shardwalk::SHARDWALK_SET {

extern const Kernels kKernels = {SHARDWALK_NAME(SHARDWALK_SET),
                                 skip_gram,
                                 multiply<false>,
                                 kMultiplyHalves,
                                 multiply_sparse,
                                 halve,
                                 dot_rows,
                                 exponentiate,
                                 solve,
                                 row_adam,
                                 normalise,
                                 normalise_backward};

}  // namespace shardwalk::SHARDWALK_SET
