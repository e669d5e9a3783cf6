#include "tests/bench/comparison.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/base/status_macros.h"
#include "tests/bench/process_usage.h"

namespace shardplan::bench {
namespace {

double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

absl::Status TakeTurn(const Contender& contender, const Load& load,
                      int64_t calls, std::vector<double>& item_microseconds) {
  ASSIGN_OR_RETURN(const double start_seconds, CpuSeconds(contender.pid));
  RETURN_IF_ERROR(SendLoad(contender.address, load, calls));
  ASSIGN_OR_RETURN(const double end_seconds, CpuSeconds(contender.pid));
  item_microseconds.push_back((end_seconds - start_seconds) * 1e6 /
                              static_cast<double>(calls * load.items_per_call));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Comparison> Compare(const Contender& server,
                                   const Contender& echo, const Load& load,
                                   int rounds, int64_t calls_per_round) {
  // A round that does not count lets threads and heaps settle.
  RETURN_IF_ERROR(SendLoad(server.address, load, calls_per_round));
  RETURN_IF_ERROR(SendLoad(echo.address, load, calls_per_round));

  absl::PrintF("\n%s: %d calls a round, %d in flight; CPU us per %s\n",
               load.rpc, calls_per_round, load.calls_in_flight,
               load.items_per_call == 1 ? "call" : "item");
  absl::PrintF("%8s %9s %9s %9s\n", "round", "server", "echo", "ratio");
  std::vector<double> server_times;
  std::vector<double> echo_times;
  std::vector<double> ratios;
  for (int round = 1; round <= rounds; ++round) {
    // Each goes first in every other round.
    for (const bool servers_turn : {round % 2 == 1, round % 2 == 0}) {
      RETURN_IF_ERROR(TakeTurn(servers_turn ? server : echo, load,
                               calls_per_round,
                               servers_turn ? server_times : echo_times));
    }
    ratios.push_back(server_times.back() / echo_times.back());
    absl::PrintF("%8d %9.2f %9.2f %9.2f\n", round, server_times.back(),
                 echo_times.back(), ratios.back());
  }
  const Comparison medians = {Median(server_times), Median(echo_times),
                              Median(ratios)};
  absl::PrintF("%8s %9.2f %9.2f %9.2f\n", "median", medians.server_microseconds,
               medians.other_microseconds, medians.ratio);
  return medians;
}

absl::StatusOr<Comparison> CompareWithPeer(
    const Contender& server,
    const std::function<absl::StatusOr<double>()>& peer_microseconds,
    const Load& load, int rounds, int64_t calls_per_round) {
  std::vector<double> server_times;
  std::vector<double> peer_times;
  std::vector<double> ratios;
  for (int round = 1; round <= rounds; ++round) {
    // The server goes second, right after the peer's timed work.
    ASSIGN_OR_RETURN(peer_times.emplace_back(), peer_microseconds());
    RETURN_IF_ERROR(TakeTurn(server, load, calls_per_round, server_times));
    ratios.push_back(peer_times.back() / server_times.back());
    absl::PrintF("%18s %9.2f, ratio %.0f\n", "server", server_times.back(),
                 ratios.back());
  }
  return Comparison{Median(server_times), Median(peer_times), Median(ratios)};
}

}  // namespace shardplan::bench
