#include "server/codec/job.h"

#include <optional>
#include <string>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/codec/cost.h"
#include "server/codec/hf_config.h"
#include "server/codec/layout_request.h"
#include "server/codec/plan.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

using Response = v1::PlanJobResponse;
static_assert(static_cast<int>(LayerRecompute::kNone) == v1::Layout::NONE &&
              static_cast<int>(LayerRecompute::kFull) ==
                  v1::Layout::Recompute_MAX);

template <typename T>
std::optional<T> If(bool is_set, T value) {
  return is_set ? std::optional(value) : std::nullopt;
}

absl::Status DecodeTrainer(const v1::Trainer& message, TrainerSpec& trainer) {
  trainer = {
      .name = message.name(),
      .overlap_data_parallel = If(message.has_overlap_data_parallel(),
                                  message.overlap_data_parallel()),
      .overlap_tensor_parallel = If(message.has_overlap_tensor_parallel(),
                                    message.overlap_tensor_parallel()),
      .gradient_dtype = message.gradient_dtype(),
      .fused = If(message.has_fused(), message.fused())};
  return CheckKnownFields(message);
}

absl::Status DecodeLayout(const v1::Layout& message, PartialLayout& layout) {
  if (!v1::Layout::Recompute_IsValid(message.recompute())) {
    return UnknownValue("recompute", message.recompute(),
                        v1::Layout::Recompute_MAX);
  }
  layout = {
      .data = If(message.has_data(), message.data()),
      .tensor = If(message.has_tensor(), message.tensor()),
      .context = If(message.has_context(), message.context()),
      .pipeline = If(message.has_pipeline(), message.pipeline()),
      .virtual_stages =
          If(message.has_virtual_stages(), message.virtual_stages()),
      .stage_layers = {message.stage_layers().begin(),
                       message.stage_layers().end()},
      .expert = If(message.has_expert(), message.expert()),
      .expert_tensor = If(message.has_expert_tensor(), message.expert_tensor()),
      .micro_batch = If(message.has_micro_batch(), message.micro_batch()),
      .zero = If(message.has_zero(), message.zero()),
      .sequence_parallel =
          If(message.has_sequence_parallel(), message.sequence_parallel()),
      .recompute = If(message.recompute() != v1::Layout::RECOMPUTE_UNSPECIFIED,
                      static_cast<LayerRecompute>(message.recompute()))};
  return CheckKnownFields(message);
}

absl::Status DecodeMeasurement(const v1::PlanJobRequest::Measurement& message,
                               JobQuery::Measurement& measured) {
  RETURN_IF_ERROR(CheckKnownFields(message));
  measured.step_seconds = message.step_seconds();
  return Within("layout", DecodeLayout(message.layout(), measured.layout));
}

void EncodeTrainer(const Trainer& trainer, v1::Trainer& message) {
  message.set_name(std::string(TrainerName(trainer.name)));
  message.set_overlap_data_parallel(trainer.overlap_data_parallel);
  message.set_overlap_tensor_parallel(trainer.overlap_tensor_parallel);
  message.set_gradient_dtype(std::string(DTypeName(trainer.gradient_dtype)));
  message.set_fused(trainer.fused);
}

void EncodeLayout(const Layout& layout, v1::Layout& message) {
  message.set_data(layout.data);
  message.set_tensor(layout.tensor);
  message.set_context(layout.context);
  message.set_pipeline(layout.pipeline);
  message.set_virtual_stages(layout.virtual_stages);
  Copy(layout.stage_layers, *message.mutable_stage_layers());
  message.set_expert(layout.expert);
  message.set_expert_tensor(layout.expert_tensor);
  message.set_micro_batch(layout.micro_batch);
  message.set_zero(layout.zero);
  message.set_sequence_parallel(layout.sequence_parallel);
  message.set_recompute(static_cast<v1::Layout::Recompute>(layout.recompute));
}

void EncodeStage(const Candidate::Stage& stage, Response::Stage& message) {
  message.set_peak_memory_bytes(stage.peak_memory_bytes);
  Encode(stage.memory, *message.mutable_memory());
  for (const Summary::Memory& point : stage.memory_curve) {
    Encode(point, *message.add_memory_curve());
  }
  message.set_warmup(stage.warmup);
}

void EncodeFreePlan(const JobAnswer::FreePlan& plan,
                    Response::FreePlan& message) {
  message.set_step_seconds(plan.step_seconds);
  message.set_peak_memory_bytes(plan.peak_memory_bytes);
  message.set_gain(plan.gain);
  message.set_candidate(plan.candidate);
  Copy(plan.parallelism, *message.mutable_parallelism());
  if (plan.request) Encode(*plan.request, *message.mutable_request());
}

}  // namespace

absl::StatusOr<JobQuery> DecodeJob(absl::string_view bytes) {
  v1::PlanJobRequest message;
  RETURN_IF_ERROR(Parse(bytes, message));
  if (!message.has_model()) return Missing("model");
  if (!message.has_hardware()) return Missing("hardware");
  JobQuery query = {.sequence_length = message.sequence_length(),
                    .global_batch = message.global_batch(),
                    .limit = message.limit(),
                    .with_requests = message.with_requests()};
  ASSIGN_OR_RETURN(query.model, DecodeHfConfig(message.model()));
  RETURN_IF_ERROR(
      Within("hardware", Decode(message.hardware(), query.hardware)));
  RETURN_IF_ERROR(
      Within("trainer", DecodeTrainer(message.trainer(), query.trainer)));
  RETURN_IF_ERROR(
      Within("layout", DecodeLayout(message.layout(), query.layout)));
  if (message.has_measured()) {
    RETURN_IF_ERROR(Within(
        "measured",
        DecodeMeasurement(message.measured(),
                          query.measured.emplace(JobQuery::Measurement{}))));
  }
  RETURN_IF_ERROR(
      Within("sustained", Decode(message.sustained(), query.sustained)));
  return query;
}

void Encode(const Candidate& candidate, Response::Candidate& message) {
  EncodeLayout(candidate.layout, *message.mutable_layout());
  message.set_step_seconds(candidate.step_seconds);
  message.set_peak_memory_bytes(candidate.peak_memory_bytes);
  message.set_fits(candidate.fits);
  message.set_config(candidate.config);
  message.set_runnable(candidate.runnable);
  message.set_tokens_per_second(candidate.tokens_per_second);
  message.set_mfu(candidate.mfu);
  message.set_microbatches(candidate.microbatches);
  v1::Cost& cost = *message.mutable_cost();
  Encode(candidate.cost, cost);
  cost.set_seconds(candidate.step_seconds);
  cost.set_hidden_seconds(candidate.hidden_seconds);
  cost.set_idle_seconds(candidate.idle_seconds);
  Encode(candidate.time, *message.mutable_time());
  for (const Candidate::Stage& stage : candidate.stages) {
    EncodeStage(stage, *message.add_stages());
  }
  for (const Plan::Pipeline::Chunk& chunk : candidate.chunks) {
    Encode(chunk, *message.add_chunks());
  }
  Copy(candidate.parallelism, *message.mutable_parallelism());
  if (candidate.request) Encode(*candidate.request, *message.mutable_request());
}

void Encode(const JobAnswer& answer, Response& message) {
  Response::Model& model = *message.mutable_model();
  model.set_description(answer.model.description);
  model.set_parameters(answer.model.parameters);
  model.set_matmul_flops_per_token(answer.model.matmul_flops_per_token);
  model.set_attention_flops_per_token(answer.model.attention_flops_per_token);
  message.set_hardware(answer.hardware);
  EncodeTrainer(answer.trainer, *message.mutable_trainer());
  message.set_memory_budget_bytes(answer.memory_budget_bytes);
  Copy(answer.assumptions, *message.mutable_assumptions());
  message.set_median_error(answer.median_error);
  message.set_high_error(answer.high_error);
  message.set_calibration(answer.calibration);
  message.set_devices_needed(answer.devices_needed);
  if (answer.free_plan) {
    EncodeFreePlan(*answer.free_plan, *message.mutable_free_plan());
  }
  Encode(answer.sustained, *message.mutable_sustained());
}

}  // namespace shardplan::server
