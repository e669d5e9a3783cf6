// What each trainer does by default, and which layouts it can run.
#ifndef SHARDPLAN_CORE_JOB_TRAINERS_H_
#define SHARDPLAN_CORE_JOB_TRAINERS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/job/job.h"

namespace shardplan {

// A Trainer as a request states it.
struct TrainerSpec {
  std::string name;
  std::optional<bool> overlap_data_parallel;
  std::optional<bool> overlap_tensor_parallel;
  std::string gradient_dtype;
  std::optional<bool> fused;
};

// Errors are about "trainer.<field>".
absl::StatusOr<Trainer> SettleTrainer(const TrainerSpec& spec);

// As requests spell it.
absl::string_view TrainerName(Trainer::Name name);

// Whether the trainer runs the collectives of sequence parallelism beside their
// matmuls. Both the price and the config go by this.
bool OverlapsTensorParallelism(const Job& job, const Layout& layout);

// Whether matmuls that read the same activations each gather and keep their own
// copy, and each reduce their own part of its gradient.
bool GathersForEachMatmul(const Job& job);

// The stage_layers of a runnable layout whose trainer cannot take every split:
// the most even that it can take. Otherwise empty.
std::vector<int> ForcedStageLayers(const Job& job, const Layout& layout);

// A sentence on why the job's trainer cannot run the layout, or nothing if it
// can. `layout` passes CheckLayout, except that its stage_layers may be empty:
// the search calls this for every layout, and then takes the forced split, or
// any if none is forced, to be runnable.
std::optional<std::string> WhyNotRunnable(const Job& job, const Layout& layout);

// What to give the trainer, or else a comment that says why it cannot be done.
std::string ConfigFor(const Job& job, const Layout& layout);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_TRAINERS_H_
