#include "core/plan/ledger.h"

#include <algorithm>
#include <limits>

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

// A tensor's buffer as it is produced, and as any replay produces it again.
struct Sources {
  int first = kNone;
  int replayed = kNone;
};

class Tallier {
 public:
  Tallier(const Program& program, const Timeline& timeline,
          const Placements& placements, const Labeling& labeling)
      : program_(program),
        timeline_(timeline),
        placements_(placements),
        labeling_(labeling),
        step_{0, timeline.moments() - 1},
        sources_(program.tensors.size()) {}

  Ledger Run() && {
    ledger_.accesses.resize(timeline_.reads().size());
    ledger_.buffers.reserve(2 * program_.tensors.size());
    for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
      Follow(tensor);
    }
    for (int node = 0; node < std::ssize(program_.nodes); ++node) {
      if (labeling_.scratch[node] == 0 || !labeling_.Runs(program_.nodes[node]))
        continue;
      const int moment = timeline_.MomentOf(node);
      Allocate(kNone, Kind::kScratch, labeling_.scratch[node],
               {moment, moment});
    }
    AddUp();
    return std::move(ledger_);
  }

 private:
  using Kind = Buffer::Kind;

  int Allocate(int tensor, Kind kind, double bytes, Moments held,
               bool persistent = false) {
    ledger_.buffers.push_back(
        {tensor, kind, persistent, bytes, persistent ? step_ : held});
    return static_cast<int>(ledger_.buffers.size()) - 1;
  }

  void Hold(int buffer, int until) {
    int& last = ledger_.buffers[buffer].held.last;
    last = std::max(last, until);
  }

  // Returns when the tensor is produced again, if ever. A view comes after the
  // tensor that it views, which by then has given it its buffers.
  int Produce(int id) {
    const Tensor& tensor = program_.tensors[id];
    const double bytes =
        placements_.StoredBytes(tensor, labeling_.produced[id]);
    const int born = timeline_.BirthOf(id);
    Sources& sources = sources_[id];
    if (sources.first == kNone) {
      sources.first =
          Allocate(id, Kind::kTensor, bytes, {born, born}, tensor.persistent);
    }
    if (tensor.producer == kNone || tensor.producer >= program_.forward_nodes ||
        !labeling_.replayed[tensor.producer]) {
      return std::numeric_limits<int>::max();
    }
    const int reborn =
        timeline_.MomentOf(program_.nodes[tensor.producer].replay);
    if (sources.replayed == kNone) {
      sources.replayed = Allocate(id, Kind::kTensor, bytes, {reborn, reborn});
    }
    return reborn;
  }

  // Returns the buffer of the copy that the read takes.
  int CopyFor(int index, int source) {
    const Read& read = timeline_.reads()[index];
    const int label = labeling_.read[index];
    const CopyReuse reuse = labeling_.reuses[read.tensor];
    const int span = timeline_.SpanOf(reuse, read.moment);
    Copy* copy = absl::c_find_if(
        copies_, [&](const Copy& held) { return held.label == label; });
    if (copy == copies_.end()) copy = &copies_.emplace_back(Copy{label, kNone});
    ledger_.accesses[index] =
        copy->span == span ? Access::kReused : Access::kResharded;
    if (copy->span == span) return copy->buffer;

    const int type = program_.tensors[read.tensor].type;
    const int produced = labeling_.produced[read.tensor];
    const std::vector<double>& bytes = placements_.bytes(type);
    Hold(source, std::max(read.moment, read.flight.last));
    // In a flat buffer, the smaller of the two is a part of the larger.
    if (program_.HasFlatBuffers() && labeling_.Once(program_, read.tensor)) {
      *copy = {label, span,
               Allocate(read.tensor, Kind::kCopy,
                        std::max(bytes[label] - bytes[produced], 0.0), step_,
                        /*persistent=*/true)};
      return copy->buffer;
    }
    if (placements_.Communicates(type, produced, label)) {
      Allocate(read.tensor, Kind::kScratch,
               std::max(bytes[produced], bytes[label]), read.flight);
    }
    *copy = {label, span,
             Allocate(read.tensor, Kind::kCopy, bytes[label], read.flight,
                      reuse == CopyReuse::kAcrossMicrobatches)};
    return copy->buffer;
  }

  void Follow(int tensor) {
    const int reborn = Produce(tensor);
    copies_.clear();
    for (const int index : timeline_.ReadsOf(tensor)) {
      const Read& read = timeline_.reads()[index];
      if (read.node != kNone && !labeling_.Runs(program_.nodes[read.node])) {
        ledger_.accesses[index] = Access::kNotRun;
        continue;
      }
      int buffer = read.moment > reborn ? sources_[tensor].replayed
                                        : sources_[tensor].first;
      if (labeling_.read[index] != labeling_.produced[tensor]) {
        buffer = CopyFor(index, buffer);
      }
      Hold(buffer, read.until);
      const int view = ViewMadeBy(program_, read);
      if (view == kNone) continue;
      (IsReplayed(program_, read) ? sources_[view].replayed
                                  : sources_[view].first) = buffer;
    }
  }

  void AddUp() {
    std::vector<double>& bytes = ledger_.bytes;
    bytes.resize(timeline_.moments() + 1);
    const auto add = [&](Moments moments, double more) {
      bytes[moments.first] += more;
      bytes[moments.last + 1] -= more;
    };
    std::vector<double> saved(program_.schedule.chunks);
    for (const Buffer& buffer : ledger_.buffers) {
      add(buffer.held, buffer.bytes);
      if (buffer.persistent || !timeline_.Saves(buffer.held)) continue;
      saved[timeline_.ChunkAt(buffer.held.first)] += buffer.bytes;
    }
    const auto weigh = [&](const Schedule::Counts& counts) {
      return absl::c_inner_product(counts, saved, 0.0);
    };
    for (int chunk = 0; chunk < program_.schedule.chunks; ++chunk) {
      ledger_.others.push_back(&*absl::c_max_element(
          timeline_.OthersInFlight(chunk),
          [&](const auto& a, const auto& b) { return weigh(a) < weigh(b); }));
    }
    for (const Phase& pass : timeline_.passes()) {
      add(pass.moments, weigh(*ledger_.others[pass.chunk]));
    }
    bytes.pop_back();
    absl::c_partial_sum(bytes, bytes.begin());
  }

  const Program& program_;
  const Timeline& timeline_;
  const Placements& placements_;
  const Labeling& labeling_;
  const Moments step_;
  std::vector<Sources> sources_;         // By tensor.
  absl::InlinedVector<Copy, 8> copies_;  // Of the tensor that is followed.
  Ledger ledger_;
};

}  // namespace

Ledger Tally(const Program& program, const Timeline& timeline,
             const Placements& placements, const Labeling& labeling) {
  return Tallier(program, timeline, placements, labeling).Run();
}

}  // namespace shardplan
