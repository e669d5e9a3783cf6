// PlanJob.
#include <cmath>
#include <map>
#include <set>

#include "core/job/model_types.h"
#include "server/codec/sort_maps.h"
#include "shardplan/v1/job.pb.h"
#include "tests/fuzz/promises.h"
#include "tests/fuzz/rpc.h"

namespace shardplan::fuzz {
namespace {

using Request = v1::PlanJobRequest;
using Response = v1::PlanJobResponse;

// A job plans many graphs. This is enough for a small model on a few devices.
constexpr int kJobPolls = 2000;

// It uses every device, keeps what the request fixes, and takes the batch.
void CheckLayout(const Request& request, const Response::Candidate& candidate) {
  const v1::Layout& layout = candidate.layout();
  REQUIRE(int64_t{layout.data()} * layout.tensor() * layout.context() *
              layout.pipeline() ==
          request.hardware().devices());
  REQUIRE(int64_t{layout.data()} * layout.micro_batch() *
              candidate.microbatches() ==
          request.global_batch());
  REQUIRE(layout.stage_layers_size() ==
          layout.pipeline() * layout.virtual_stages());
  v1::Layout fixed = layout;
  if (!request.layout().stage_layers().empty()) fixed.clear_stage_layers();
  fixed.MergeFrom(request.layout());
  REQUIRE(Bytes(fixed) == Bytes(layout));
}

void CheckPrice(const Response& job, const Response::Candidate& candidate) {
  CheckCost(candidate.cost());
  REQUIRE(candidate.step_seconds() > 0);
  REQUIRE(std::isfinite(candidate.tokens_per_second()));
  REQUIRE(std::isfinite(candidate.mfu()));
  REQUIRE(candidate.peak_memory_bytes() > 0);
  REQUIRE(candidate.fits() ==
          (candidate.peak_memory_bytes() <= job.memory_budget_bytes()));
  REQUIRE(candidate.stages_size() == candidate.layout().pipeline());
  for (const Response::Stage& stage : candidate.stages()) {
    REQUIRE(stage.peak_memory_bytes() <= candidate.peak_memory_bytes());
  }
  if (!candidate.has_request()) return;
  v1::PlanGraphResponse plan;
  const absl::Status status =
      Call(server::HandlePlanGraph, Bytes(candidate.request()), plan);
  // The fuzzer's own limits may end it.
  if (absl::IsCancelled(status) || absl::IsResourceExhausted(status)) return;
  REQUIRE(status.ok());
  REQUIRE(AboutEqual(plan.cost().seconds() * job.calibration(),
                     candidate.step_seconds()));
  REQUIRE(plan.peak_memory_bytes() == candidate.peak_memory_bytes());
}

void CheckJob(const Request& request, const Response& job) {
  REQUIRE(job.model().parameters() > 0);
  REQUIRE(!job.candidates().empty());
  REQUIRE(request.limit() == 0 || job.candidates_size() <= request.limit());
  const Response::Candidate* before = &job.candidates(0);
  for (const Response::Candidate& candidate : job.candidates()) {
    CheckLayout(request, candidate);
    CheckPrice(job, candidate);
    REQUIRE(candidate.has_request() == request.with_requests());
    REQUIRE(candidate.fits() == before->fits());
    REQUIRE(candidate.fits()
                ? AtMost(before->step_seconds(), candidate.step_seconds())
                : before->peak_memory_bytes() <= candidate.peak_memory_bytes());
    before = &candidate;
  }
  REQUIRE(!job.has_free_plan() || AtMost(job.free_plan().step_seconds(),
                                         job.candidates(0).step_seconds()));
}

// An error is about the job, and never about a graph that the server made.
void CheckBlame(const absl::Status& status) {
  if (absl::IsCancelled(status) || absl::IsResourceExhausted(status)) return;
  const absl::string_view text = status.message();
  const std::string field(text.substr(0, text.find_first_of(".:")));
  REQUIRE(field == "request" || field.starts_with("<field ") ||
          Request::descriptor()->FindFieldByName(field) != nullptr);
}

bool RunSorted(absl::string_view bytes) {
  const std::string sorted = Sorted<Request>(bytes, server::SortJobMaps);
  Response job;
  const absl::Status status =
      Call(server::HandlePlanJob, sorted, job, kJobPolls);
  if (!status.ok()) {
    CheckBlame(status);
    return false;
  }
  Request request;
  REQUIRE(request.ParseFromString(sorted));
  CheckJob(request, job);
  return true;
}

constexpr Rpc kRpcs[] = {{TypeOf<Request>, RunSorted}};

constexpr absl::string_view kJob =
    "hardware { device: 'h100' devices: 2 } sequence_length: 16 "
    "global_batch: 4 limit: 2";

// Each type gets one of these in turn.
constexpr absl::string_view kVariations[] = {
    "with_requests: true limit: 1",
    "trainer { name: 'torchtitan' fused: true gradient_dtype: 'bfloat16' }",
    "trainer { name: 'paddleformers' } layout { pipeline: 2 }",
    "hardware { memory_bytes: 1000 } layout { pipeline: 1 }",
    R"pb(layout { tensor: 2 sequence_parallel: true recompute: SELECTIVE }
         measured {
           layout { micro_batch: 2 }
           step_seconds: 0.01
         }
         sustained { matmul_share: 0.5 })pb",
    R"pb(layout {
           pipeline: 2
           virtual_stages: 2
           stage_layers: [ 0, 1, 1, 0 ]
         })pb",
    "trainer { name: 'shardplan' } layout { data: 2 zero: 3 } limit: 1"};

// Its sizes and switches are all there, so that mutation finds them.
google::protobuf::Struct SmallConfig(const ModelType& type) {
  const std::map<absl::string_view, double> sizes = {
      {"vocab_size", 32},          {"hidden_size", 16},
      {"intermediate_size", 32},   {"moe_intermediate_size", 32},
      {"num_hidden_layers", 2},    {"num_attention_heads", 4},
      {"num_key_value_heads", 2},  {"num_experts", 4},
      {"num_experts_per_tok", 2},  {"sliding_window", 8},
      {"first_k_dense_replace", 1}};
  std::set<absl::string_view> seen;
  google::protobuf::Struct config;
  auto& fields = *config.mutable_fields();
  fields["model_type"].set_string_value(type.fixed.type);
  for (const ConfigKey& key : type.keys) {
    const std::string name(key.spellings.empty() ? key.name
                                                 : key.spellings.back());
    // The first key of a name counts.
    if (!seen.insert(key.name).second) continue;
    const auto size = sizes.find(key.name);
    if (size != sizes.end()) {
      fields[name].set_number_value(size->second);
    } else if (const auto* number = std::get_if<double>(&key.default_value)) {
      fields[name].set_number_value(*number);
    } else if (const auto* flag = std::get_if<bool>(&key.default_value)) {
      fields[name].set_bool_value(*flag);
    }
  }
  return config;
}

Texts Seeds() {
  Texts seeds;
  for (const ModelType& type : ModelTypes()) {
    auto request = FromText<Request>(kJob);
    *request.mutable_model() = SmallConfig(type);
    request.MergeFrom(
        FromText<Request>(kVariations[seeds.size() % std::size(kVariations)]));
    seeds.push_back(Seed(kRpcs, request));
  }
  return seeds;
}

Texts Words() {
  std::set<std::string> words = {
      "a100-80gb",      "b200",    "megatron",          "torchtitan",
      "shardplan",      "float32", "bfloat16",          "eager",
      "full_attention", "relu2",   "sliding_attention", "rope_parameters",
      "paddleformers"};
  for (const ModelType& type : ModelTypes()) {
    words.insert(type.fixed.type);
    for (const ConfigKey& key : type.keys) {
      words.emplace(key.name);
      for (const absl::string_view name : key.spellings) words.emplace(name);
    }
  }
  return {words.begin(), words.end()};
}

}  // namespace

const Target kPlanJob = RpcTarget<kRpcs>(Seeds, Words);

}  // namespace shardplan::fuzz
