#include "core/job/layout_bounds.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/algorithm/container.h"
#include "core/cost/efficiency.h"
#include "core/job/accuracy.h"
#include "core/job/score.h"

namespace shardplan {
namespace {

// A probe has so many times the microbatch, and so bounds larger ones too.
constexpr int kProbeGrowth = 2;

constexpr double Lanes::*kLanes[] = {&Lanes::kernels,     &Lanes::beside,
                                     &Lanes::sends,       &Lanes::alone_once,
                                     &Lanes::beside_once, &Lanes::launches};

// Of `count` such segments.
void AddTime(const SegmentPart& part, double count, SegmentPart& sum) {
  for (const int pass : {0, 1}) {
    for (const auto lane : kLanes) {
      sum.lanes[pass].*lane += count * (part.lanes[pass].*lane);
    }
  }
}

// With this share of the work, which takes as many launches.
SegmentPart WithShare(const SegmentPart& part, double share) {
  SegmentPart less;
  AddTime(part, share, less);
  for (const int pass : {0, 1}) {
    less.lanes[pass].launches = part.lanes[pass].launches;
  }
  return less;
}

void AddMemory(const SegmentPart& part, double factor, SegmentPart& sum) {
  sum.kept_bytes += factor * part.kept_bytes;
  sum.saved_bytes += factor * part.saved_bytes;
  sum.peak_bytes =
      std::max({sum.peak_bytes, sum.saved_bytes, factor * part.peak_bytes});
}

// A chunk waits for its first weights, and that wait can hide other traffic.
// This moves as much out from beside the kernels as could shorten the phases.
Lanes WithBestWait(Lanes lanes) {
  const double busy = std::max(lanes.kernels, lanes.launches);
  const double free = std::min(busy - lanes.kernels, lanes.beside);
  const double more =
      ((1 - kContention) * (lanes.beside - free) - busy) / (2 - kContention);
  const double wait = free + std::max(more, 0.0);
  lanes.kernels += wait;
  lanes.beside -= wait;
  return lanes;
}

// In every respect.
SegmentPart Least(SegmentPart a, const SegmentPart& b) {
  for (const auto lane : kLanes) {
    for (const int pass : {0, 1}) {
      a.lanes[pass].*lane = std::min(a.lanes[pass].*lane, b.lanes[pass].*lane);
    }
  }
  for (const auto bytes : {&SegmentPart::kept_bytes, &SegmentPart::saved_bytes,
                           &SegmentPart::peak_bytes}) {
    a.*bytes = std::min(a.*bytes, b.*bytes);
  }
  return a;
}

// Of a microbatch's sequences: the share of one device.
double LoadOf(const Layout& layout) {
  return static_cast<double>(layout.micro_batch) / layout.tensor /
         layout.context;
}

// Otherwise the tensor devices all route the same tokens.
bool DividesSequence(const Job& job, const Layout& layout) {
  return job.sequence_length % (int64_t{layout.tensor} * layout.context) == 0;
}

// Of a group of every `inner`th of `outer` devices: the time to gather much
// first across nodes and then within blocks of `boundary`, as a share of that
// in one step.
double TwoStepShare(const Job& job, double boundary, double inner,
                    double outer) {
  Device device = job.device;
  device.node_bytes_per_second *= job.sustained.node_share;
  device.network_bytes_per_second *= job.sustained.network_share;
  const auto seconds = [&](double group, double per_node, double pieces) {
    constexpr double kManyBytes = 1e15;
    return GroupOn(device, group, per_node)
        .StepCost(StepKind::kAllGather, pieces * kManyBytes)
        .seconds();
  };
  const auto node = static_cast<double>(device.devices_per_node);
  return (seconds(outer / boundary, node / boundary, 1) +
          seconds(boundary / inner, boundary / inner, outer / boundary)) /
         seconds(outer / inner, node / inner, 1);
}

// The rows that a device gives each weight.
double RowsOf(PartName name, const Layout& layout) {
  return LoadOf(layout) * (name == kActivations ? layout.tensor : 1);
}

}  // namespace

LayoutBounds::LayoutBounds(const Job& job, const SegmentKinds& kinds,
                           double margin)
    : job_(job), kinds_(kinds), sure_share_(1 - margin) {
  const bool routed = 2 * absl::c_count_if(job.model.layers,
                                           [](const auto& layer) {
                                             return layer.has_experts;
                                           }) >=
                      std::ssize(job.model.layers);
  for (int kind = 1; kind <= std::ssize(kinds.layers); ++kind) {
    if (kinds.layers[kind - 1].has_experts != routed) continue;
    usual_kinds_.push_back(kind);
    usual_layers_ += kinds.counts[kind];
  }
}

bool LayoutBounds::IsAligned(const Layout& layout) const {
  const int64_t node = job_.device.devices_per_node;
  const int model = layout.tensor * layout.context;
  const int blocks[] = {layout.tensor, model, model * layout.data,
                        layout.expert_tensor,
                        layout.expert_tensor * layout.expert};
  return job_.hardware.devices <= node ||
         absl::c_all_of(blocks, [&](int block) {
           return node % block == 0 || block % node == 0;
         });
}

bool LayoutBounds::Divides(int boundary, int inner, int outer) const {
  const int64_t node = job_.device.devices_per_node;
  return inner < boundary && boundary <= node && node < outer;
}

bool LayoutBounds::IsDivided(PartName name, const Layout& layout) const {
  const std::array dense = {layout.tensor, layout.tensor * layout.context};
  const std::array experts = {layout.expert_tensor,
                              layout.expert_tensor * layout.expert};
  return absl::c_any_of(name == kActivations ? experts : dense, [&](int end) {
    if (name != kActivations) return Divides(end, 1, experts[0]);
    return Divides(end, 1, dense[0]) || Divides(end, dense[0], dense[1]);
  });
}

// Whether `known` does each device's share of the work at least as cheaply,
// given a microbatch that is large enough.
bool LayoutBounds::IsPlainer(PartName name, const Layout& known,
                             const Layout& layout) const {
  if (known.recompute != layout.recompute &&
      known.recompute != LayerRecompute::kNone) {
    return false;
  }
  if (name == kExpertActivations) {
    return known.expert == layout.expert &&
           known.expert_tensor == layout.expert_tensor;
  }
  return layout.tensor % known.tensor == 0 &&
         layout.context % known.context == 0 &&
         (known.tensor == 1 ||
          known.sequence_parallel == layout.sequence_parallel) &&
         (IsAligned(known) ||
          (known.tensor == layout.tensor && known.context == layout.context));
}

// Equal for layouts whose weights cost the same.
LayoutBounds::Key LayoutBounds::WeightsKey(PartName name, const Layout& layout,
                                           bool several_microbatches) const {
  const int model = layout.tensor * layout.context;
  const int experts = layout.expert_tensor * layout.expert;
  const int inner = name == kWeights ? layout.tensor : experts;
  const bool aligned = IsAligned(layout);
  const auto matters = [&](int boundary) {
    const int outer = model * layout.data;
    return !aligned || (Divides(boundary, inner, outer) &&
                        TwoStepShare(job_, boundary, inner, outer) < 1)
               ? boundary
               : 0;
  };
  if (name == kWeights) {
    return {layout.pipeline,
            layout.zero,
            several_microbatches,
            layout.tensor,
            layout.sequence_parallel,
            matters(model),
            matters(layout.expert_tensor),
            matters(experts)};
  }
  return {layout.pipeline, layout.zero,          several_microbatches,
          layout.expert,   layout.expert_tensor, matters(layout.tensor),
          matters(model)};
}

void LayoutBounds::Learn(const Layout& layout, bool several_microbatches,
                         const Sample& sample) {
  if (first_ == nullptr) first_ = &sample;
  flat_buffers_[layout.pipeline > 1][layout.zero] = sample.flat_buffers;
  for (const PartName name : {kWeights, kExpertWeights}) {
    weights_[name].try_emplace(WeightsKey(name, layout, several_microbatches),
                               &sample.parts[name]);
  }
  // Without accumulators, the kernels write the weights' gradients.
  if (!several_microbatches) return;
  for (const PartName name : {kActivations, kExpertActivations}) {
    if (IsDivided(name, layout)) continue;
    if (name == kExpertActivations && !DividesSequence(job_, layout)) continue;
    activations_[name].push_back({layout, &sample.parts[name]});
  }
}

const LayoutBounds::Floor& LayoutBounds::FloorOf(PartName name,
                                                 const Layout& layout) {
  const auto recompute = static_cast<int>(layout.recompute);
  Key key = {layout.micro_batch, recompute, layout.tensor * layout.context};
  if (name == kActivations) {
    key[3] = layout.tensor;
    key[4] = layout.sequence_parallel;
  } else {
    key[4] = layout.expert;
    key[5] = layout.expert_tensor;
  }
  Floor& floor = floors_[name][key];
  for (; floor.seen < activations_[name].size(); ++floor.seen) {
    const auto& [known, part] = activations_[name][floor.seen];
    if (!IsPlainer(name, known, layout)) continue;
    const double factor = LoadOf(layout) / LoadOf(known);
    // More rows take no less time, but may take no more.
    const double rows = RowsOf(name, known) / RowsOf(name, layout);
    const double time_factor = factor * std::min(rows, 1.0);
    double seconds = 0;
    double bytes = 0;
    for (size_t kind = 0; kind < part->size(); ++kind) {
      const SegmentPart& own = (*part)[kind];
      bytes +=
          factor * (kinds_.counts[kind] * own.saved_bytes + own.peak_bytes);
      for (const Lanes& lanes : WithShare(own, time_factor).lanes) {
        seconds += kinds_.counts[kind] * TimeOf(lanes, 1).each_seconds;
      }
    }
    if (seconds > floor.time.total) floor.time = {part, time_factor, seconds};
    if (known.recompute != layout.recompute) continue;
    if (bytes > floor.memory.total) floor.memory = {part, factor, bytes};
    floor.probed |=
        Score::Rounded(rows) >= 1 &&
        (name == kExpertActivations ||
         (known.tensor == layout.tensor && known.context == layout.context));
  }
  return floor;
}

std::optional<Layout> LayoutBounds::ProbeFor(const Layout& layout,
                                             Decided level) {
  Layout probe = {.recompute = layout.recompute};
  int64_t micro_batch = layout.micro_batch;
  if (level == Decided::kDense) {
    if (FloorOf(kActivations, layout).probed) return std::nullopt;
    probe.tensor = layout.tensor;
    probe.context = layout.context;
    probe.sequence_parallel = layout.sequence_parallel;
    // Tensor devices that cannot divide the sequence must divide the experts.
    if (job_.model.has_experts() && !DividesSequence(job_, layout)) {
      probe.expert_tensor = layout.tensor;
    }
  } else {
    if (level != Decided::kExperts || !job_.model.has_experts() ||
        FloorOf(kExpertActivations, layout).probed) {
      return std::nullopt;
    }
    probe.data = layout.expert * layout.expert_tensor;
    probe.expert = layout.expert;
    probe.expert_tensor = layout.expert_tensor;
    micro_batch =
        CeilDivide(micro_batch, int64_t{layout.tensor} * layout.context);
  }
  probe.micro_batch = static_cast<int>(std::min<int64_t>(
      kProbeGrowth * micro_batch, std::numeric_limits<int>::max()));
  return probe;
}

void LayoutBounds::AddActivations(PartName name, const Layout& layout) {
  const Floor& floor = FloorOf(name, layout);
  double share = 1;
  for (const int end : {layout.tensor, layout.tensor * layout.context}) {
    if (name == kExpertActivations && Divides(end, 1, layout.expert_tensor)) {
      share = std::min(share, TwoStepShare(job_, end, 1, layout.expert_tensor));
    }
  }
  for (size_t kind = 0; kind < sum_.size(); ++kind) {
    if (const auto& [part, factor, total] = floor.time; part != nullptr) {
      AddTime(WithShare((*part)[kind], share * factor), 1, sum_[kind]);
    }
    if (const auto& [part, factor, total] = floor.memory; part != nullptr) {
      AddMemory((*part)[kind], factor, sum_[kind]);
    }
  }
}

void LayoutBounds::AddWeights(PartName name, const Layout& layout,
                              Decided level) {
  const bool several = job_.Microbatches(layout) > 1;
  const auto known =
      level < Decided::kZero
          ? weights_[name].end()
          : weights_[name].find(WeightsKey(name, layout, several));
  if (known != weights_[name].end()) {
    for (size_t kind = 0; kind < sum_.size(); ++kind) {
      AddTime((*known->second)[kind], 1, sum_[kind]);
      AddMemory((*known->second)[kind], 1, sum_[kind]);
    }
    return;
  }
  // All that is sure is what each ZeRO level must hold of a parameter.
  constexpr double kWeightBytes = 2, kOptimizerBytes = 12;
  const int zero = level < Decided::kZero ? 3 : layout.zero;
  const double all = layout.data * layout.tensor * layout.context;
  const double cut = name == kWeights ? layout.tensor
                     : level < Decided::kExperts
                         ? all
                         : layout.expert * layout.expert_tensor;
  const auto& flats = flat_buffers_[layout.pipeline > 1];
  const bool flat =
      level < Decided::kZero ? flats[2] && flats[3] && several : flats[zero];
  const double gradient =
      several || flat ? ByteSize(job_.trainer.gradient_dtype) : 0;
  const double bytes = kOptimizerBytes / (zero >= 1 ? all : cut) +
                       gradient / (zero >= 2 && !flat ? all : cut) +
                       (zero <= (flat ? 2 : 1) ? kWeightBytes / cut : 0);
  for (size_t kind = 0; kind < sum_.size(); ++kind) {
    const SegmentPart& part = first_->parts[name][kind];
    // A kernel makes a weight's whole gradient, before any of it is shared out.
    AddMemory({.kept_bytes = bytes * part.parameters,
               .peak_bytes = ByteSize(job_.trainer.gradient_dtype) *
                             part.largest_parameter / cut},
              1, sum_[kind]);
  }
}

// Stage r of p holds min(m, p - r) microbatches. So it has room for so many of
// the usual layers, and the fullest stage has at least as many as it takes to
// place them all.
LayoutBounds::Bound LayoutBounds::BoundStages(const Schedule& schedule) {
  const auto budget = static_cast<double>(MemoryBudget(job_));
  const int stages = schedule.stages;
  const auto seconds_of = [&](const SegmentPart& stage) {
    double seconds = 0;
    for (const Lanes& lanes : stage.lanes) {
      const auto [each, once] = TimeOf(stages > 1 ? WithBestWait(lanes) : lanes,
                                       schedule.chunks > 1 ? stages : 1);
      seconds += each + once / schedule.Length();
    }
    return seconds;
  };
  SegmentPart whole;
  for (size_t kind = 0; kind < sum_.size(); ++kind) {
    AddTime(sum_[kind], kinds_.counts[kind], whole);
    whole.kept_bytes += kinds_.counts[kind] * sum_[kind].kept_bytes;
    whole.saved_bytes += kinds_.counts[kind] * sum_[kind].saved_bytes;
  }
  const double sum = seconds_of(whole);
  const SegmentPart& head = sum_.back();
  const double head_bytes = head.kept_bytes + head.peak_bytes;
  double peak = std::max(head_bytes, (whole.kept_bytes + whole.saved_bytes -
                                      head.saved_bytes + head.peak_bytes) /
                                         stages);
  if (stages == 1) {
    for (const SegmentPart& kind : sum_) {
      peak = std::max(peak, whole.kept_bytes + kind.peak_bytes);
    }
    return {sure_share_ * peak, sure_share_ * StepSeconds(schedule, sum, sum)};
  }

  SegmentPart layer = sum_[usual_kinds_[0]];
  for (const int kind : usual_kinds_) layer = Least(layer, sum_[kind]);
  room_.clear();
  double layers_per_byte = 0;
  double displaced = 0;  // The layers in place of which the ends are held.
  for (int stage = 0; stage < stages; ++stage) {
    const double each =
        layer.kept_bytes +
        std::min(schedule.microbatches, stages - stage) * layer.saved_bytes;
    const double base = stage == stages - 1
                            ? head_bytes
                            : layer.peak_bytes - layer.saved_bytes +
                                  (stage == 0 ? sum_[0].kept_bytes : 0);
    room_.push_back(
        std::max(std::floor((budget / sure_share_ - base) / each), 0.0));
    layers_per_byte += 1 / each;
    displaced += base / each;
  }
  peak = sure_share_ *
         std::max(peak, (usual_layers_ + displaced) / layers_per_byte);
  double most = sum / stages;
  if (absl::c_accumulate(room_, 0.0) < usual_layers_) {
    return {std::max(peak, budget + 1),
            sure_share_ * StepSeconds(schedule, most, sum)};
  }
  // The other stages have up to `count` layers each, and the last the rest.
  double least = std::numeric_limits<double>::infinity();
  for (int count = usual_layers_ / stages; count <= usual_layers_; ++count) {
    SegmentPart other, last = head;
    AddTime(layer, count, other);
    if (seconds_of(other) >= least) break;
    double rest = usual_layers_;
    for (int stage = 0; stage < stages - 1; ++stage) {
      rest -= std::min<double>(room_[stage], count);
    }
    if (rest > room_.back()) continue;
    AddTime(layer, std::max(rest, 0.0), last);
    least = std::min(least, std::max(seconds_of(other), seconds_of(last)));
  }
  most = std::max(most, least);
  return {peak, sure_share_ * StepSeconds(schedule, most, sum)};
}

LayoutBounds::Bound LayoutBounds::Of(const Layout& layout, Decided level) {
  if (first_ == nullptr) return {};
  sum_.assign(kinds_.counts.size(), {});
  AddActivations(kActivations, layout);
  AddWeights(kWeights, layout, level);
  if (job_.model.has_experts()) {
    if (level >= Decided::kExperts) {
      AddActivations(kExpertActivations, layout);
    }
    AddWeights(kExpertWeights, layout, level);
  }
  Schedule schedule = {static_cast<int>(job_.Microbatches(layout)),
                       layout.pipeline, layout.virtual_stages};
  if (level < Decided::kVirtualStages && schedule.stages > 1 &&
      schedule.microbatches % schedule.stages == 0) {
    schedule.chunks =
        static_cast<int>(kinds_.of_segment.size()) / schedule.stages;
  }
  return BoundStages(schedule);
}

}  // namespace shardplan
