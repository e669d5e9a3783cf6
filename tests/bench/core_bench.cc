// Times inference in process. "Infer" rows are the core alone, on queries that
// are already decoded; "Handle" rows go from bytes to bytes. An iteration takes
// the next request of the mix, so no row repeats one input.
#include <benchmark/benchmark.h>

#include <atomic>
#include <deque>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "core/inference/infer.h"
#include "server/codec/inference.h"
#include "server/codec/placement.h"
#include "server/handlers/handlers.h"
#include "tests/bench/request_mix.h"

namespace shardplan::bench {
namespace {

struct DecodedRequest {
  const Rule* rule;
  ProcessMesh mesh;
  OpQuery query;
};

// The result borrows from `request`. Fails unless the core has an answer, since
// an error would be timed as a quick one.
absl::StatusOr<DecodedRequest> DecodeAndCheck(
    const v1::InferSpmdRequest& request) {
  const Rule* const rule = BuiltinRules().Find(request.op());
  if (rule == nullptr) return BuiltinRules().NotFound(request.op());
  ASSIGN_OR_RETURN(const ProcessMesh mesh,
                   server::DecodeMesh(request.process_mesh()));
  DecodedRequest decoded = {rule, mesh};
  RETURN_IF_ERROR(server::Decode(request, mesh, decoded.query));
  RETURN_IF_ERROR(Infer(*rule, mesh, decoded.query).status());
  return decoded;
}

// Runs a handler and its parts, all on this thread.
absl::Status Handle(server::Handler& handler,
                    const server::Environment& environment,
                    absl::string_view request) {
  std::atomic<int64_t> reply_bytes = 0;
  server::ReplyChunks head;
  server::ReplyWriter head_writer(head, reply_bytes);
  ASSIGN_OR_RETURN(const server::Parts parts,
                   handler(environment, request, Stop(), head_writer));
  for (int part = 0; part < parts.count; ++part) {
    server::ReplyChunks chunks;
    server::ReplyWriter writer(chunks, reply_bytes);
    RETURN_IF_ERROR(parts.write(part, Stop(), writer));
  }
  return absl::OkStatus();
}

// Adds a row that calls `run` on each of `inputs` in turn. One input holds
// `ops` ops, and the row's time is per op.
template <typename Input, typename Run>
void AddRow(const std::string& name, const std::vector<Input>& inputs, int ops,
            Run run) {
  const auto row = [&inputs, ops, run](benchmark::State& state) {
    size_t next = 0;
    while (state.KeepRunningBatch(ops)) {
      if (!run(inputs[next])) {
        state.SkipWithError("a request failed");
        break;
      }
      if (++next == inputs.size()) next = 0;
    }
  };
  benchmark::RegisterBenchmark(name.c_str(), row);
}

absl::Status RunBenchmarks() {
  ASSIGN_OR_RETURN(const std::vector<MixRequest> mix, MakeRequestMix());
  const std::vector<std::string> batches = MakeBatches(mix);
  std::deque<v1::InferSpmdRequest> messages;
  std::map<absl::string_view, std::vector<DecodedRequest>> by_family;
  std::vector<DecodedRequest> all_families;
  for (const MixRequest& request : mix) {
    v1::InferSpmdRequest& message = messages.emplace_back();
    message.ParseFromString(request.bytes);
    const absl::StatusOr<DecodedRequest> decoded = DecodeAndCheck(message);
    if (!decoded.ok()) {
      return absl::InternalError(absl::StrCat(
          decoded.status().message(), ", in ", message.ShortDebugString()));
    }
    by_family[request.family].push_back(*decoded);
    all_families.push_back(*decoded);
  }

  const auto infer = [](const DecodedRequest& request) {
    return Infer(*request.rule, request.mesh, request.query).ok();
  };
  for (const auto& [family, requests] : by_family) {
    AddRow(absl::StrCat("Infer/", family), requests, 1, infer);
  }
  AddRow("Infer/mix", all_families, 1, infer);

  server::Metrics metrics(BuiltinRules());
  const server::Environment environment = {BuiltinRules(), metrics};
  AddRow("HandleInferSpmd/mix", mix, 1, [&](const MixRequest& request) {
    return Handle(server::HandleInferSpmd, environment, request.bytes).ok();
  });
  AddRow("HandleBatchInferSpmd/mix/per_item", batches, kBatchItems,
         [&](const std::string& batch) {
           return Handle(server::HandleBatchInferSpmd, environment, batch).ok();
         });
  benchmark::RunSpecifiedBenchmarks();
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardplan::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  const absl::Status status = shardplan::bench::RunBenchmarks();
  benchmark::Shutdown();
  if (status.ok()) return 0;
  std::cerr << "core_bench: " << status.message() << "\n";
  return 1;
}
