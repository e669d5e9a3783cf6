#include "core/job/caveats.h"

#include <utility>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace shardplan {
namespace {

// Several times the largest steps that are in use.
constexpr int64_t kDoubtfulTokens = 1 << 28;
constexpr int64_t kLeastSuggestedBatch = 8;

bool FixesAnything(const PartialLayout& layout) {
  return layout.data || layout.tensor || layout.context || layout.pipeline ||
         layout.virtual_stages || !layout.stage_layers.empty() ||
         layout.expert || layout.expert_tensor || layout.micro_batch ||
         layout.zero || layout.sequence_parallel.has_value() ||
         layout.recompute;
}

std::string Shortfall(const JobQuery& query, const Job& job,
                      const Candidate& smallest) {
  if (smallest.fits) return "";
  const double share = static_cast<double>(smallest.peak_memory_bytes) /
                       static_cast<double>(job.device.memory_bytes);
  return absl::StrFormat(
      "Layout 1 needs %.0f%% of a device's whole memory, %s.%s", 100 * share,
      share > 1 ? "so it would run out"
                : "so it only reaches into the reserve, and may still run",
      FixesAnything(query.layout)
          ? " Leaving some of the fixed fields open may find a layout that "
            "fits on the same devices."
          : "");
}

std::string PastPositions(const JobQuery& query) {
  const auto found = query.model.find("max_position_embeddings");
  const double* most = found == query.model.end()
                           ? nullptr
                           : std::get_if<double>(&found->second);
  if (most == nullptr || static_cast<double>(query.sequence_length) <= *most) {
    return "";
  }
  return absl::StrFormat(
      "The sequence of %d tokens is longer than the config's "
      "max_position_embeddings of %.15g. It is priced all the same.",
      query.sequence_length, *most);
}

std::string SmallerNodes(const JobQuery& query, const Job& job) {
  const absl::StatusOr<Device> stated = SettleDevice(query.hardware);
  const int64_t used = job.device.devices_per_node;
  if (!stated.ok() || stated->devices_per_node == used) return "";
  return absl::StrCat("Only ", used, " of a node's ", stated->devices_per_node,
                      " devices are used, so that all nodes are alike. Set "
                      "hardware.devices_per_node to choose otherwise.");
}

}  // namespace

std::string BatchHint(const JobQuery& query) {
  const int64_t batch = query.global_batch;
  const int64_t length = query.sequence_length;
  if (batch <= kDoubtfulTokens / length || batch % length != 0 ||
      batch / length < kLeastSuggestedBatch) {
    return "";
  }
  return absl::StrCat("The batch counts sequences: if you meant ", batch,
                      " tokens, give ", batch / length, ".");
}

std::vector<std::string> Caveats(const JobQuery& query, const Job& job,
                                 const Candidate& first) {
  std::vector<std::string> sentences = {
      BatchHint(query), Shortfall(query, job, first), PastPositions(query),
      SmallerNodes(query, job)};
  std::erase(sentences, "");
  for (const auto& [applies, sentence] :
       {std::pair<bool, const char*>(
            absl::StrContains(first.config, "# WARNING"),
            "The trainer's config cannot express all of this model. Read the "
            "WARNING near its top."),
        {job.device.name == "mi300x",
         "No published run is on this kind of device, and its sustained rates "
         "are guesses. Expect several times the usual error, or calibrate."},
        {job.model.has_experts(),
         "Few of the published runs have experts, so expect a larger error. "
         "All-to-alls are not overlapped, nor sent once for each node as by "
         "DeepEP, so layouts with experts across nodes are priced too slow and "
         "ranked too low."},
        {job.trainer.name == Trainer::Name::kPaddleFormers,
         "None of the published runs is of PaddleFormers. It is priced with "
         "torchtitan's rates, so expect a larger error, or calibrate."},
        {job.trainer.name != Trainer::Name::kMegatron,
         "This trainer's rates come from older kernels and from devices with a "
         "power cap, so do not choose a trainer by these times."}}) {
    if (applies) sentences.emplace_back(sentence);
  }
  return sentences;
}

}  // namespace shardplan
