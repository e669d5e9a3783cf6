// Measures a real shardplan-server against its speed and memory targets. A
// missed target is reported; only a failure to measure is an error.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/base/status_macros.h"
#include "tests/bench/comparison.h"
#include "tests/bench/dtensor.h"
#include "tests/bench/inference_loads.h"
#include "tests/bench/process_usage.h"
#include "tests/bench/report.h"
#include "tests/support/server_process.h"

ABSL_FLAG(int, rounds, 61, "Turns that the server and the echo each take.");
ABSL_FLAG(int, unary_calls, 4'000, "Unary calls in one turn.");
ABSL_FLAG(int, batch_calls, 40, "Batches in one turn.");
ABSL_FLAG(int, memory_calls, 1'000'000,
          "Further unary calls before peak memory is read.");
ABSL_FLAG(std::string, python, "",
          "A Python that has torch. Empty: DTensor is not timed.");

namespace shardplan::bench {
namespace {

Figure AgainstEcho(absl::string_view item, const Comparison& comparison,
                   double target) {
  return {absl::StrCat(item, " / echo"),
          comparison.ratio,
          "x",
          Bound::kAtMost,
          target,
          absl::StrFormat("%.2f us, %.2f us", comparison.server_microseconds,
                          comparison.other_microseconds)};
}

absl::StatusOr<Figure> AgainstDTensor(const std::string& python,
                                      const Contender& server,
                                      const Load& batches) {
  // Each round starts PyTorch anew, which takes seconds.
  const int rounds = std::min(absl::GetFlag(FLAGS_rounds), 7);
  ASSIGN_OR_RETURN(const Comparison comparison,
                   CompareWithPeer(
                       server, [&] { return DTensorMicroseconds(python); },
                       batches, rounds, absl::GetFlag(FLAGS_batch_calls)));
  return Figure{
      "DTensor / batched item",
      comparison.ratio,
      "x",
      Bound::kAtLeast,
      500,
      absl::StrFormat("%.0f us, %.2f us", comparison.other_microseconds,
                      comparison.server_microseconds)};
}

// The peak is the process's own, so it covers the timed rounds too.
absl::StatusOr<Figure> PeakMemory(const Contender& server, const Load& unary) {
  const int calls = absl::GetFlag(FLAGS_memory_calls);
  absl::PrintF("\nMaking %d more unary calls before reading peak memory\n",
               calls);
  RETURN_IF_ERROR(SendLoad(server.address, unary, calls));
  ASSIGN_OR_RETURN(const int64_t bytes, PeakResidentBytes(server.pid));
  return Figure{"peak resident memory",
                static_cast<double>(bytes) / 1e6,
                " MB",
                Bound::kUnder,
                100,
                absl::StrCat("the rounds and ", calls, " calls")};
}

absl::Status Measure(const Contender& server, const Contender& echo) {
  ASSIGN_OR_RETURN(const std::vector<MixRequest> mix, MakeRequestMix());
  const Load unary_load = UnaryLoad(mix);
  const Load batch_load = BatchLoad(mix);
  const int rounds = absl::GetFlag(FLAGS_rounds);
  std::vector<Figure> figures;

  ASSIGN_OR_RETURN(const Comparison unary,
                   Compare(server, echo, unary_load, rounds,
                           absl::GetFlag(FLAGS_unary_calls)));
  figures.push_back(AgainstEcho("unary call", unary, 1.25));
  ASSIGN_OR_RETURN(const Comparison batched,
                   Compare(server, echo, batch_load, rounds,
                           absl::GetFlag(FLAGS_batch_calls)));
  figures.push_back(AgainstEcho("batched item", batched, 3));
  if (const std::string python = absl::GetFlag(FLAGS_python); !python.empty()) {
    ASSIGN_OR_RETURN(figures.emplace_back(),
                     AgainstDTensor(python, server, batch_load));
  }
  ASSIGN_OR_RETURN(figures.emplace_back(), PeakMemory(server, unary_load));
  PrintReport(figures);
  return absl::OkStatus();
}

absl::Status Run() {
  for (const auto* flag :
       {&FLAGS_rounds, &FLAGS_unary_calls, &FLAGS_batch_calls}) {
    if (absl::GetFlag(*flag) < 1) {
      return absl::InvalidArgumentError(
          "--rounds, --unary_calls and --batch_calls must be 1 or more");
    }
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<ServerProcess> server,
                   ServerProcess::Start());
  ASSIGN_OR_RETURN(const std::unique_ptr<Subprocess> echo,
                   Subprocess::Start({SHARDPLAN_ECHO_PATH}));
  const std::optional<std::string> echo_address = echo->ReadLine();
  if (!echo_address) {
    return absl::UnavailableError(
        absl::StrCat("the echo did not start: ", echo->Wait().err));
  }
  return Measure({server->pid(), server->address()},
                 {echo->pid(), *echo_address});
}

}  // namespace
}  // namespace shardplan::bench

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "measures shardplan-server beside a gRPC echo and DTensor");
  absl::ParseCommandLine(argc, argv);
  setlinebuf(stdout);  // Rounds show as they end, also through a pipe.
  const absl::Status status = shardplan::bench::Run();
  if (status.ok()) return 0;
  std::cerr << "service_bench: " << status.message() << "\n";
  return 1;
}
