#include "core/plan/ledger.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/container/inlined_vector.h"

namespace shardplan {
namespace {

// The latest copy of a tensor in one placement.
struct Copy {
  int label;
  int span;
  int buffer;
};

}  // namespace

Ledger Tally(const Program& program, const Timeline& timeline,
             const Placements& placements, const Labeling& labeling) {
  const int end = timeline.moments() - 1;
  Ledger ledger = {.accesses = std::vector<Access>(timeline.reads().size()),
                   .bytes = std::vector<double>(timeline.moments() + 1)};
  std::vector<Buffer>& buffers = ledger.buffers;
  buffers.reserve(program.tensors.size());
  // A view comes after the tensor that it views, which by then has set this.
  std::vector<int> sources(program.tensors.size(), kNone);
  absl::InlinedVector<Copy, 8> copies;

  for (int id = 0; id < std::ssize(program.tensors); ++id) {
    const Tensor& tensor = program.tensors[id];
    const std::vector<double>& bytes = placements.bytes(tensor.type);
    const int produced = labeling.produced[id];
    const auto allocate = [&](double size, int first, int last) {
      buffers.push_back({id, sources[id] != kNone, size, first, last});
      return static_cast<int>(buffers.size()) - 1;
    };
    if (tensor.producer == kNone) {
      sources[id] = allocate(placements.StoredBytes(tensor, produced), 0, end);
    } else if (sources[id] == kNone) {
      const int born = timeline.MomentOf(tensor.producer);
      sources[id] = allocate(bytes[produced], born, born);
    }
    const auto hold = [&](int buffer, int until) {
      int& last = buffers[buffer].last_moment;
      last = std::max(last, until);
    };

    copies.clear();
    for (const int index : timeline.ReadsOf(id)) {
      const Read& read = timeline.reads()[index];
      const int label = labeling.read[index];
      int buffer = sources[id];
      if (label != produced) {
        const int span = timeline.SpanOf(labeling.reuses[id], read.moment);
        Copy* copy = absl::c_find_if(
            copies, [&](const Copy& held) { return held.label == label; });
        if (copy == copies.end()) {
          copy = &copies.emplace_back(Copy{label, kNone});
        }
        ledger.accesses[index] =
            copy->span == span ? Access::kReused : Access::kResharded;
        if (copy->span != span) {
          hold(sources[id], read.moment);
          *copy = {label, span, allocate(bytes[label], read.moment, 0)};
        }
        buffer = copy->buffer;
      }
      hold(buffer, read.node == kNone ? end : read.moment);
      const int view = ViewMadeBy(program, read);
      if (view != kNone) sources[view] = buffer;
    }
  }

  for (const Buffer& buffer : buffers) {
    ledger.bytes[buffer.first_moment] += buffer.bytes;
    ledger.bytes[buffer.last_moment + 1] -= buffer.bytes;
  }
  ledger.bytes.pop_back();
  absl::c_partial_sum(ledger.bytes, ledger.bytes.begin());
  return ledger;
}

}  // namespace shardplan
