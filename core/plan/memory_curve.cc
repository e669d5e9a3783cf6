#include "core/plan/memory_curve.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "absl/algorithm/container.h"

namespace shardplan {
namespace {

constexpr int64_t kMaxPoints = 64;

enum Kind : uint8_t {
  kWeights,
  kGradients,
  kState,
  kActivations,
  kCopies,
  kBuffers,
  kKinds
};
using Bytes = std::array<double, kKinds>;

void Add(const Bytes& more, double times, Bytes& sum) {
  for (int kind = 0; kind < kKinds; ++kind) sum[kind] += times * more[kind];
}

Bytes ByKind(const Assembly& assembly, const Buffer& buffer) {
  Bytes bytes = {};
  if (buffer.kind == Buffer::Kind::kScratch) {
    bytes[kBuffers] = buffer.bytes;
    return bytes;
  }
  const Tensor& tensor = assembly.program.tensors[buffer.tensor];
  const bool is_copy = buffer.kind == Buffer::Kind::kCopy;
  if (tensor.kind == TensorKind::kGradient) {
    bytes[kGradients] = buffer.bytes;
  } else if (!is_copy && tensor.kind == TensorKind::kActivation) {
    bytes[kActivations] = buffer.bytes;
  } else if (is_copy && buffer.persistent &&
             assembly.program.HasFlatBuffers()) {
    bytes[kWeights] = buffer.bytes;
  } else if (is_copy || tensor.producer != kNone) {
    bytes[kCopies] = buffer.bytes;
  } else {
    bytes[kWeights] = assembly.placements.bytes(
        tensor.type)[assembly.labeling.produced[buffer.tensor]];
    bytes[kState] = buffer.bytes - bytes[kWeights];
  }
  return bytes;
}

// The first of the fullest moments in each run of nodes.
std::vector<int> HighPoints(const Assembly& assembly) {
  const std::vector<double>& bytes = assembly.ledger.bytes;
  const int64_t nodes = std::ssize(assembly.program.nodes);
  const int64_t runs = std::clamp<int64_t>(nodes, 1, kMaxPoints);
  std::vector<int> moments;
  auto begin = bytes.begin();
  for (int64_t run = 1; run <= runs; ++run) {
    const auto next_node = static_cast<int>(run * nodes / runs);
    const auto end =
        run == runs ? bytes.end()
                    : bytes.begin() + assembly.timeline.MomentOf(next_node);
    moments.push_back(
        static_cast<int>(std::max_element(begin, end) - bytes.begin()));
    begin = end;
  }
  return moments;
}

}  // namespace

void TraceMemory(const Assembly& assembly, Summary& summary) {
  const Timeline& timeline = assembly.timeline;
  const Ledger& ledger = assembly.ledger;
  const std::vector<int> moments = HighPoints(assembly);
  // By moment: how many points come before it.
  std::vector<int> before(timeline.moments() + 1);
  for (const int moment : moments) before[moment + 1] = 1;
  absl::c_partial_sum(before, before.begin());

  std::vector<Bytes> changes(moments.size() + 1);  // Since the last point.
  std::vector<Bytes> saved(assembly.program.schedule.chunks);
  for (const Buffer& buffer : ledger.buffers) {
    const Bytes bytes = ByKind(assembly, buffer);
    Add(bytes, 1, changes[before[buffer.held.first]]);
    Add(bytes, -1, changes[before[buffer.held.last + 1]]);
    if (buffer.persistent || !timeline.Saves(buffer.held)) continue;
    Add(bytes, 1, saved[timeline.ChunkAt(buffer.held.first)]);
  }

  Bytes own = {};  // Without the other microbatches in flight.
  double peak = -1;
  for (size_t point = 0; point < moments.size(); ++point) {
    const int moment = moments[point];
    Add(changes[point], 1, own);
    Bytes held = own;
    const Schedule::Counts& others = *ledger.others[timeline.ChunkAt(moment)];
    for (size_t chunk = 0; chunk < saved.size(); ++chunk) {
      Add(saved[chunk], others[chunk], held);
    }
    // The whole fits an integer, and rounding must not take a part past it.
    const double whole = std::max(0.0, ledger.bytes[moment]);
    const auto count = [&](Kind kind) {
      return static_cast<int64_t>(std::clamp(held[kind], 0.0, whole));
    };
    summary.memory_curve.push_back(
        {count(kWeights), count(kGradients), count(kState), count(kActivations),
         count(kCopies), count(kBuffers), timeline.NodeAt(moment)});
    if (whole <= peak) continue;
    peak = whole;
    summary.memory = summary.memory_curve.back();
  }
}

}  // namespace shardplan
