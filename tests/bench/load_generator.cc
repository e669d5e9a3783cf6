// Sends the request mix to a server on command. Each line of standard input is
// "ADDRESS RPC CALLS", and is answered with the number of ops that were sent.
#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "tests/bench/inference_loads.h"

namespace shardplan::bench {
namespace {

absl::Status Run() {
  ASSIGN_OR_RETURN(const std::vector<MixRequest> mix, MakeRequestMix());
  const Load unary = UnaryLoad(mix);
  const Load batches = BatchLoad(mix);
  std::string address;
  std::string rpc;
  int64_t calls = 0;
  while (std::cin >> address >> rpc >> calls) {
    if (rpc != unary.rpc && rpc != batches.rpc) {
      return absl::InvalidArgumentError(absl::StrCat(
          "got ", rpc, ", expected ", unary.rpc, " or ", batches.rpc));
    }
    const Load& load = rpc == unary.rpc ? unary : batches;
    RETURN_IF_ERROR(SendLoad(address, load, calls));
    std::cout << calls * load.items_per_call << std::endl;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardplan::bench

int main() {
  const absl::Status status = shardplan::bench::Run();
  if (status.ok()) return 0;
  std::cerr << "load_generator: " << status.message() << "\n";
  return 1;
}
