#include "core/job/layout_space.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <set>

#include "absl/algorithm/container.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/job/layout_rules.h"
#include "core/job/trainers.h"

namespace shardplan {
namespace {

// Real jobs have under a twentieth of this.
constexpr size_t kMostRoots = 1'000'000;

// Those that a field can hold, ascending.
std::vector<int> Divisors(int64_t number) {
  std::set<int> divisors;
  for (int64_t small = 1; small * small <= number; ++small) {
    if (number % small != 0) continue;
    divisors.insert(static_cast<int>(small));
    if (number / small > std::numeric_limits<int>::max()) continue;
    divisors.insert(static_cast<int>(number / small));
  }
  return {divisors.begin(), divisors.end()};
}

// The fixed value, or else those of `all` that divide `number`.
std::vector<int> Choices(std::optional<int> fixed, const std::vector<int>& all,
                         int64_t number) {
  if (fixed) return {*fixed};
  std::vector<int> choices;
  absl::c_copy_if(all, std::back_inserter(choices),
                  [&](int value) { return number % value == 0; });
  return choices;
}

}  // namespace

LayoutSpace::LayoutSpace(const Job& job, const PartialLayout& fixed)
    : job_(&job),
      fixed_(&fixed),
      device_divisors_(Divisors(job.hardware.devices)),
      batch_divisors_(Divisors(job.global_batch)) {}

absl::StatusOr<LayoutSpace> LayoutSpace::Create(const Job& job,
                                                const PartialLayout& fixed,
                                                const Stop& stop) {
  LayoutSpace space(job, fixed);
  RETURN_IF_ERROR(space.AddRoots(stop));
  for (const bool only_runnable : {true, false}) {
    space.only_runnable_ = only_runnable;
    ASSIGN_OR_RETURN(const int degrees, space.CountDegrees(stop));
    space.has_several_degrees_ = degrees > 1;
    if (degrees > 0) return space;
  }
  absl::Status why = Within("layout", space.first_refusal_);
  if (space.refusals_ == 1) return why;
  return Invalid(
      "layout: no layout of ", job.hardware.devices,
      " devices suits this model, batch and sequence with the fields "
      "that are set. The first that was tried fails at ",
      why.message());
}

bool LayoutSpace::Passes(const PartialLayout& layout) {
  const absl::Status status = CheckLayout(*job_, layout);
  first_refusal_.Update(status);
  refusals_ += status.ok() ? 0 : 1;
  return status.ok();
}

absl::Status LayoutSpace::AddRoots(const Stop& stop) {
  // What is left for the degrees that are not fixed.
  int64_t free = job_->hardware.devices;
  for (const std::optional<int> degree :
       {fixed_->data, fixed_->tensor, fixed_->context, fixed_->pipeline}) {
    free /= degree.value_or(1);
  }
  constexpr std::optional<int> PartialLayout::*kDegrees[] = {
      &PartialLayout::pipeline, &PartialLayout::tensor, &PartialLayout::context,
      &PartialLayout::data};
  std::vector<std::pair<PartialLayout, int64_t>> open = {{*fixed_, free}};
  for (const auto* field = kDegrees; field != std::end(kDegrees); ++field) {
    if (fixed_->**field) continue;
    const bool is_last =
        std::all_of(field + 1, std::end(kDegrees),
                    [&](auto later) { return fixed_->*later; });
    for (auto& [layout, left] : std::exchange(open, {})) {
      RETURN_IF_ERROR(stop.Check());
      for (const int degree : Choices(std::nullopt, device_divisors_, left)) {
        if (is_last && degree != left) continue;
        layout.** field = degree;
        if (Passes(layout)) open.emplace_back(layout, left / degree);
      }
    }
  }
  for (auto& [layout, left] : open) {
    RETURN_IF_ERROR(stop.Check());
    AddRootsWith(std::move(layout));
    if (roots_.size() <= kMostRoots) continue;
    return absl::ResourceExhaustedError(absl::StrCat(
        "layout: got over ", kMostRoots,
        " layouts to search; set some of its fields, such as micro_batch"));
  }
  return absl::OkStatus();
}

void LayoutSpace::AddRootsWith(PartialLayout layout) {
  using enum LayerRecompute;
  Layout root = {.data = layout.data.value(),
                 .tensor = layout.tensor.value(),
                 .context = layout.context.value(),
                 .pipeline = layout.pipeline.value()};
  for (const int micro_batch : Choices(fixed_->micro_batch, batch_divisors_,
                                       job_->global_batch / root.data)) {
    layout.micro_batch = root.micro_batch = micro_batch;
    for (const bool parallel : {false, true}) {
      if (parallel !=
          fixed_->sequence_parallel.value_or(parallel && root.tensor > 1)) {
        continue;
      }
      layout.sequence_parallel = root.sequence_parallel = parallel;
      if (!Passes(layout)) continue;
      for (const LayerRecompute recompute : {kNone, kSelective, kFull}) {
        root.recompute = recompute;
        if (fixed_->recompute.value_or(recompute) != recompute) continue;
        roots_.push_back(root);
      }
    }
  }
}

const std::vector<std::pair<int, int>>& LayoutSpace::ExpertDegrees(
    const Layout& layout) {
  const auto [entry, is_new] =
      experts_.try_emplace({layout.tensor, layout.context, layout.pipeline});
  if (!is_new) return entry->second;
  const int64_t devices =
      job_->model.has_experts() ? job_->hardware.devices / layout.pipeline : 1;
  for (const int expert : Choices(fixed_->expert, device_divisors_, devices)) {
    for (const int inner :
         Choices(fixed_->expert_tensor, device_divisors_, devices / expert)) {
      if (Passes({.tensor = layout.tensor,
                  .context = layout.context,
                  .pipeline = layout.pipeline,
                  .expert = expert,
                  .expert_tensor = inner})) {
        entry->second.emplace_back(expert, inner);
      }
    }
  }
  return entry->second;
}

std::vector<Layout> LayoutSpace::Children(const Layout& layout, Decided level) {
  std::vector<Layout> children;
  Layout child = layout;
  if (level == Decided::kDense) {
    for (const auto& degrees : ExpertDegrees(layout)) {
      std::tie(child.expert, child.expert_tensor) = degrees;
      children.push_back(child);
    }
  } else if (level == Decided::kExperts) {
    for (child.zero = fixed_->zero.value_or(0);
         child.zero <= fixed_->zero.value_or(3); ++child.zero) {
      children.push_back(child);
    }
  } else {
    children = Leaves(layout, kMaxPipelineChunks.value);
  }
  return children;
}

std::vector<Layout> LayoutSpace::Leaves(Layout layout, int64_t most_tries) {
  layout.stage_layers = fixed_->stage_layers;
  const int given = fixed_->virtual_stages.value_or(layout.stage_layers.size() /
                                                    layout.pipeline);
  const int first = std::max(given, 1);
  std::vector<Layout> leaves;
  for (int i = 0; i < (given == 0 ? most_tries : 1); ++i) {
    layout.virtual_stages = first + i;
    // Whatever rules out one number rules out all above it.
    if (!Passes(Fixed(layout))) break;
    if (only_runnable_ && WhyNotRunnable(*job_, layout)) continue;
    Layout& leaf = leaves.emplace_back(layout);
    if (only_runnable_ && leaf.stage_layers.empty()) {
      leaf.stage_layers = ForcedStageLayers(*job_, leaf);
    }
  }
  return leaves;
}

bool LayoutSpace::HasLeaf(const Layout& layout, Decided level) {
  if (level == Decided::kZero) return !Leaves(layout, 1).empty();
  return absl::c_any_of(Children(layout, level), [&](const Layout& child) {
    return HasLeaf(child, Next(level));
  });
}

absl::StatusOr<int> LayoutSpace::CountDegrees(const Stop& stop) {
  std::optional<Degrees> first;
  for (const Layout& root : roots_) {
    RETURN_IF_ERROR(stop.Check());
    for (const Layout& layout : Children(root, Decided::kDense)) {
      if (first == DegreesOf(layout) || !HasLeaf(layout, Decided::kExperts)) {
        continue;
      }
      if (first) return 2;
      first = DegreesOf(layout);
    }
  }
  return first ? 1 : 0;
}

}  // namespace shardplan
