#include "core/program/step.h"

#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/program/accumulation.h"
#include "core/program/backward.h"
#include "core/program/check.h"
#include "core/program/fusion.h"
#include "core/program/replays.h"
#include "core/program/segments.h"

namespace shardplan {
namespace {

absl::Status CheckTraining(const Training& training) {
  if (training.loss.empty() && training.output_gradients.empty()) {
    return Invalid(
        "training.loss: got '', but no node produces a tensor of that name, "
        "and there are no output_gradients");
  }
  // With the largest tensors, this still keeps every sum finite.
  constexpr double kMostBytesPerElement = 1e6;
  const double bytes = training.optimizer_bytes_per_element.value_or(0);
  if (std::isnan(bytes) || bytes < 0 || bytes > kMostBytesPerElement) {
    return Invalid("training.optimizer_bytes_per_element: got ", bytes,
                   ", but it is from 0 to ", kMostBytesPerElement);
  }
  for (const auto& [field, dtype] :
       {std::pair("master", training.master_dtype),
        std::pair("compute", training.compute_dtype),
        std::pair("reduce", training.reduce_dtype)}) {
    if (!dtype || IsFloating(*dtype)) continue;
    return Invalid("training.", field, "_dtype: got ", DTypeName(*dtype),
                   ", but it is a floating-point type");
  }
  if (const std::optional<Conventions>& conventions = training.conventions) {
    if (conventions->zero < 0 || conventions->zero > 3) {
      return Invalid("training.conventions.zero: got ", conventions->zero,
                     ", but it is from 0 to 3");
    }
    if (training.recompute) {
      return Invalid(
          "training.recompute: got true, but with conventions only the nodes' "
          "pins say what is recomputed");
    }
  }
  if (training.microbatches < 1) {
    return Invalid("training.microbatches: got ", training.microbatches,
                   ", but it is positive, or 0 for one");
  }
  if (training.microbatches > kMaxMicrobatches.value) {
    return PastLimit("training.microbatches", training.microbatches,
                     "microbatches", kMaxMicrobatches);
  }
  return absl::OkStatus();
}

// A trainer receives a gradient straight into its buffer, with no kernel.
void SpareGivenKernels(Program& program) {
  for (Node& node : program.nodes) {
    if (node.role != Role::kGiven) continue;
    Signature& signature =
        program.ops.emplace_back(program.ops[node.op]).signature;
    signature.inputs[0].passes = signature.outputs[0].passes = 0;
    node.op = static_cast<int>(program.ops.size()) - 1;
  }
}

}  // namespace

absl::Status CheckOptions(const Graph& graph, const StepOptions& options) {
  if (options.training) return CheckTraining(*options.training);
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (!graph.inputs[i].needs_gradient) continue;
    return Invalid(Indexed("graph.inputs", i),
                   ".needs_gradient: got true, but there is no training");
  }
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (graph.nodes[i].recompute != Recompute::kAlways) continue;
    return Invalid(Indexed("graph.nodes", i),
                   ".recompute: got ALWAYS, but there is no training");
  }
  return absl::OkStatus();
}

absl::StatusOr<Program> MakeStep(const Graph& graph, const StepOptions& options,
                                 const Schedule& schedule, RuleBook& rules,
                                 const PlacementText& text, const Stop& stop) {
  const Training training = options.training.value_or(Training());
  ASSIGN_OR_RETURN(Program program, CheckGraph(graph, rules, text, stop,
                                               training.compute_dtype));
  program.schedule = schedule;
  program.overlap = training.overlap;
  program.fused = options.fused;
  program.conventions = training.conventions;
  MarkSegments(graph, program);
  if (options.training) {
    RETURN_IF_ERROR(AddBackwardPass(graph, training, rules, program));
  }
  if (schedule.microbatches > 1 || program.HasFlatBuffers()) {
    RETURN_IF_ERROR(AddAccumulators(rules, program));
  }
  if (program.conventions) SpareGivenKernels(program);
  if (options.fused) FusePointwise(program);
  if (training.recompute ||
      absl::c_any_of(graph.nodes, [](const Graph::Node& node) {
        return node.recompute == Recompute::kAlways;
      })) {
    AddReplays(training.recompute, program);
  }
  return program;
}

}  // namespace shardplan
