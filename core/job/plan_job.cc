#include "core/job/plan_job.h"

#include <set>
#include <utility>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/job/accuracy.h"
#include "core/job/calibration.h"
#include "core/job/caveats.h"
#include "core/job/free_plan.h"
#include "core/job/job_text.h"
#include "core/job/layout_rules.h"
#include "core/job/layout_search.h"

namespace shardplan {
namespace {

constexpr int kDefaultCandidates = 5;
// Far beyond any job, and a tensor of so many tokens can still be counted.
constexpr int64_t kMostSequenceLength = 1 << 24;
constexpr int64_t kMostTokens = int64_t{1} << 32;
constexpr int64_t kMostDevicesTried = 1 << 16;

absl::Status CheckSizes(const JobQuery& query, const Transformer& model) {
  const int64_t devices = query.hardware.devices;
  if (devices < 1) {
    return Invalid("hardware.devices: got ", devices,
                   ", but a job has 1 or more");
  }
  if (devices > kMaxProcesses.value) {
    return PastLimit("hardware.devices", devices, "devices", kMaxProcesses);
  }
  const int64_t length = query.sequence_length;
  if (length < 1 || length > kMostSequenceLength) {
    return Invalid("sequence_length: got ", length, ", but it is from 1 to ",
                   kMostSequenceLength);
  }
  if (model.learned_positions > 0 && length > model.learned_positions) {
    return Invalid("sequence_length: got ", length,
                   ", but the model has learned embeddings for only ",
                   model.learned_positions, " positions");
  }
  if (query.global_batch < 1 || query.global_batch > kMostTokens / length) {
    const std::string hint = BatchHint(query);
    return Invalid("global_batch: got ", query.global_batch,
                   ", but it is from 1 to ", kMostTokens / length,
                   " sequences of this length", hint.empty() ? "" : ". ", hint);
  }
  if (query.limit < 0) {
    return Invalid("limit: got ", query.limit,
                   ", but it is positive, or 0 for ", kDefaultCandidates);
  }
  if (query.limit > kMaxJobCandidates.value) {
    return PastLimit("limit", query.limit, "candidates", kMaxJobCandidates);
  }
  return absl::OkStatus();
}

// People leave a few devices of each node idle, if that makes the nodes alike:
// 256 devices in racks of 72 are 4 racks of 64.
int64_t DevicesUsedOfNode(int64_t devices, int64_t node) {
  for (int64_t used = node; devices > node && 4 * used >= 3 * node; --used) {
    if (devices % used == 0) return used;
  }
  return node;
}

// Tries the powers of two, and the job's devices times each of those. Below the
// first that fits, it then tries a few counts of whole nodes.
absl::StatusOr<int64_t> DevicesNeeded(JobQuery query, const RuleRegistry& rules,
                                      const Stop& stop) {
  const int64_t given = query.hardware.devices;
  int64_t node = 1;
  const auto first_that_fits =
      [&](const std::set<int64_t>& counts) -> absl::StatusOr<int64_t> {
    for (auto count = counts.upper_bound(given); count != counts.end();
         ++count) {
      query.hardware.devices = *count;
      ASSIGN_OR_RETURN(const Job job, SettleJob(query));
      node = job.device.devices_per_node;
      ASSIGN_OR_RETURN(const bool fits,
                       FindsLayoutThatFits(job, query.layout, rules, stop));
      if (fits) return *count;
    }
    return 0;
  };
  std::set<int64_t> counts;
  for (int64_t count : {given, int64_t{1}}) {
    for (; count <= kMostDevicesTried; count *= 2) counts.insert(count);
  }
  ASSIGN_OR_RETURN(const int64_t enough, first_that_fits(counts));
  counts.clear();
  const int64_t unit = enough <= node ? 1 : node;
  for (const int eighths : {5, 6, 7}) {
    counts.insert(CeilDivide(enough * eighths / 8, unit) * unit);
  }
  counts.erase(counts.lower_bound(enough), counts.end());
  ASSIGN_OR_RETURN(const int64_t fewer, first_that_fits(counts));
  return fewer > 0 ? fewer : enough;
}

// How long the step's flops take at the data sheet's rate. The backward pass
// has twice those of the forward pass.
double IdealSeconds(const Job& job, const ModelCounts& model) {
  return 3 * (model.matmul_flops_per_token + model.attention_flops_per_token) *
         static_cast<double>(job.global_batch * job.sequence_length) /
         (static_cast<double>(job.hardware.devices) *
          job.device.flops_per_second);
}

// Adds what follows from the candidate's layout and time.
void Complete(const Job& job, const ModelCounts& model, bool with_request,
              Candidate& candidate) {
  const Layout& layout = candidate.layout;
  candidate.tokens_per_second =
      static_cast<double>(job.global_batch * job.sequence_length) /
      candidate.step_seconds;
  candidate.mfu = IdealSeconds(job, model) / candidate.step_seconds;
  candidate.runnable = !WhyNotRunnable(job, layout);
  candidate.config = ConfigFor(job, layout);
  candidate.parallelism = DescribeLayout(job, layout);
  if (with_request) candidate.request = RequestFor(job, layout);
}

}  // namespace

absl::StatusOr<Job> SettleJob(const JobQuery& query) {
  ASSIGN_OR_RETURN(Transformer model, ReadHfConfig(query.model));
  absl::StatusOr<Device> device = SettleDevice(query.hardware);
  if (!device.ok()) return Within("hardware", device.status());
  RETURN_IF_ERROR(CheckSizes(query, model));
  Hardware hardware = query.hardware;
  if (!hardware.devices_per_node) {
    hardware.devices_per_node = device->devices_per_node =
        DevicesUsedOfNode(hardware.devices, device->devices_per_node);
  }
  ASSIGN_OR_RETURN(const Trainer trainer, SettleTrainer(query.trainer));
  const absl::StatusOr<Sustained> sustained =
      SettleSustained(query.sustained, SustainedBy(trainer, *device));
  if (!sustained.ok()) return Within("sustained", sustained.status());
  return Job{std::move(model),      std::move(hardware), *device, *sustained,
             query.sequence_length, query.global_batch,  trainer};
}

absl::StatusOr<JobAnswer> PlanJob(const JobQuery& query,
                                  const RuleRegistry& rules, const Stop& stop) {
  ASSIGN_OR_RETURN(const Job job, SettleJob(query));
  RETURN_IF_ERROR(Within("layout", CheckLayout(job, query.layout)));
  JobAnswer answer = {
      .hardware = DescribeDevices(job.device, job.hardware.devices),
      .trainer = job.trainer,
      .memory_budget_bytes = MemoryBudget(job),
      .assumptions = Assumptions(job),
      .median_error = kMedianError,
      .high_error = kHighError,
      .sustained = job.sustained};
  ASSIGN_OR_RETURN(answer.model, CountModel(job, rules, stop));
  if (query.measured) {
    ASSIGN_OR_RETURN(Calibration calibration,
                     Calibrate(job, query.layout, *query.measured,
                               IdealSeconds(job, answer.model), rules, stop));
    answer.calibration = calibration.factor;
    answer.assumptions.push_back(std::move(calibration.sentence));
  }
  ASSIGN_OR_RETURN(
      FoundLayouts found,
      SearchLayouts(job, query.layout,
                    query.limit == 0 ? kDefaultCandidates : query.limit, rules,
                    stop));
  answer.candidates = std::move(found.candidates);
  if (found.cut_short) {
    answer.assumptions.emplace_back(
        "The search reached its limit of work before it had ruled out every "
        "other layout. Fixing some of the layout's fields lets it go further.");
  }
  if (!answer.candidates.front().fits) {
    ASSIGN_OR_RETURN(answer.devices_needed, DevicesNeeded(query, rules, stop));
  } else if (job.trainer.name == Trainer::Name::kShardplan &&
             !LeavesNothingOpen(job, query.layout)) {
    ASSIGN_OR_RETURN(FoundFreePlan free,
                     SearchFreely(job, answer.candidates, rules, stop));
    free.plan.step_seconds *= answer.calibration;
    if (!query.with_requests) free.plan.request.reset();
    answer.free_plan = std::move(free.plan);
    if (free.cut_short) {
      answer.assumptions.emplace_back(
          "The free search reached its limit of work and was given up, so "
          "there may be more to gain than it shows.");
    }
  }
  for (Candidate& candidate : answer.candidates) {
    RETURN_IF_ERROR(stop.Check());
    ScaleTimes(answer.calibration, candidate);
    Complete(job, answer.model, query.with_requests, candidate);
    if (&candidate == &answer.candidates.front()) continue;
    for (Candidate::Stage& stage : candidate.stages) stage.memory_curve.clear();
  }
  // They come first, so that they are printed right after the expected error.
  const std::vector<std::string> caveats =
      Caveats(query, job, answer.candidates.front());
  answer.assumptions.insert(answer.assumptions.begin(), caveats.begin(),
                            caveats.end());
  return answer;
}

}  // namespace shardplan
