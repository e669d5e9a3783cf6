#include "core/job/calibration.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/job/job_text.h"
#include "core/job/layout_rules.h"

namespace shardplan {
namespace {

// How many times a measurement may be off before it is doubted, or refused.
constexpr double kDoubtfulFactor = 2;
constexpr double kAbsurdFactor = 1000;
// A peak of so many times a device's memory is past any error of its price.
constexpr double kAbsurdMemoryShare = 1.2;

PartialLayout Merged(PartialLayout own, const PartialLayout& fallback) {
  for (const auto field :
       {&PartialLayout::data, &PartialLayout::tensor, &PartialLayout::context,
        &PartialLayout::pipeline, &PartialLayout::virtual_stages,
        &PartialLayout::expert, &PartialLayout::expert_tensor,
        &PartialLayout::micro_batch, &PartialLayout::zero}) {
    if (!(own.*field)) own.*field = fallback.*field;
  }
  if (own.stage_layers.empty()) own.stage_layers = fallback.stage_layers;
  if (!own.sequence_parallel)
    own.sequence_parallel = fallback.sequence_parallel;
  if (!own.recompute) own.recompute = fallback.recompute;
  return own;
}

}  // namespace

absl::StatusOr<Calibration> Calibrate(const Job& job,
                                      const PartialLayout& fixed,
                                      const JobQuery::Measurement& measured,
                                      double ideal_seconds,
                                      const RuleRegistry& rules,
                                      const Stop& stop) {
  if (!std::isfinite(measured.step_seconds) || measured.step_seconds <= 0) {
    return Invalid("measured.step_seconds: got ", measured.step_seconds,
                   ", but a step takes a finite time above 0");
  }
  if (measured.step_seconds < ideal_seconds) {
    return Invalid("measured.step_seconds: got ", measured.step_seconds,
                   ", but less than ", ideal_seconds,
                   " is an MFU above 100%; give the time of a whole optimizer "
                   "step, with all its microbatches");
  }
  const absl::StatusOr<Layout> layout =
      PlainestLayout(job, Merged(measured.layout, fixed));
  if (!layout.ok()) return Within("measured.layout", layout.status());
  ASSIGN_OR_RETURN(const Candidate priced,
                   PriceLayout(job, *layout, rules, stop));
  const double memory_share = static_cast<double>(priced.peak_memory_bytes) /
                              static_cast<double>(job.device.memory_bytes);
  if (memory_share > kAbsurdMemoryShare) {
    return Invalid(absl::StrFormat(
        "measured.layout: got %s, but that needs %.1f times a "
        "device's whole memory; give all of the layout that the step ran with",
        LayoutText(*layout), memory_share));
  }
  const double factor = measured.step_seconds / priced.step_seconds;
  const double off = std::max(factor, 1 / factor);
  if (off > kAbsurdFactor) {
    return Invalid("measured.step_seconds: got ", measured.step_seconds,
                   ", but that is not within a factor of ", kAbsurdFactor,
                   " of the ", priced.step_seconds,
                   " that are predicted; give one optimizer step, in seconds");
  }
  return Calibration{
      factor,
      absl::StrFormat(
          "Times are multiplied by %.3g, since a step was measured at %.4g s "
          "and predicted at %.4g s with %s.%s",
          factor, measured.step_seconds, priced.step_seconds,
          LayoutText(*layout),
          off > kDoubtfulFactor ? " That is far off: check the layout, and "
                                  "that one optimizer step was timed."
                                : "")};
}

void ScaleTimes(double factor, Candidate& candidate) {
  Summary::Time& time = candidate.time;
  for (Cost* const cost : {&candidate.cost, &time.forward, &time.backward,
                           &time.weights, &time.gradients, &time.activations,
                           &time.recomputation, &time.optimizer, &time.sends}) {
    cost->communication_seconds *= factor;
    cost->compute_seconds *= factor;
  }
  candidate.step_seconds *= factor;
  candidate.hidden_seconds *= factor;
  candidate.idle_seconds *= factor;
  for (Plan::Pipeline::Chunk& chunk : candidate.chunks) {
    chunk.forward_seconds *= factor;
    chunk.backward_seconds *= factor;
  }
}

}  // namespace shardplan
