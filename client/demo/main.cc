// Places a Llama-3-8B decoder layer, given only its weights' placements.
#include <iostream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "client/cli/notation.h"
#include "client/cli/status_macros.h"
#include "client/cli/terminal.h"
#include "client/demo/tracer.h"

ABSL_FLAG(std::string, server, "127.0.0.1:50051", "the server's HOST:PORT");

namespace shardplan::demo {
namespace {

constexpr char kMesh[] = "dp=4,tp=8";

constexpr char kIntroduction[] = R"(
Only the tokens and the weights are placed by hand, as Megatron places them.
[dp,-] cuts dim 0 over dp and keeps dim 1 whole; sum(tp) is a pending sum.
Local shapes are those of process 0.

)";

// The embedding and one decoder layer, less the rotary embedding, which keeps
// its operands' placements. 32 query heads share 8 key heads of width 128.
std::vector<Step> LlamaLayer() {
  const auto given = [](const char* name, const char* tensor) {
    return Step{.name = name, .given = tensor};
  };
  const auto op = [](const char* name, const char* op,
                     std::vector<std::string> inputs,
                     const char* attrs = "{}") {
    return Step{.name = name,
                .op = op,
                .inputs = std::move(inputs),
                .attrs_json = attrs};
  };
  return {
      given("tokens", "int64:16x2048[dp,-]"),
      given("w_embed", "bfloat16:128256x4096[tp,-]"),
      op("x", "embedding", {"tokens", "w_embed"}),

      given("w_norm1", "bfloat16:4096"),
      op("norm1", "rms_norm", {"x", "w_norm1"}),
      given("w_q", "bfloat16:4096x4096[-,tp]"),
      op("q_flat", "matmul", {"norm1", "w_q"}),
      op("q", "reshape", {"q_flat"}, R"({"shape": [0, 0, 32, 128]})"),
      given("w_k", "bfloat16:4096x1024[-,tp]"),
      op("k_flat", "matmul", {"norm1", "w_k"}),
      op("k", "reshape", {"k_flat"}, R"({"shape": [0, 0, 8, 128]})"),
      given("w_v", "bfloat16:4096x1024[-,tp]"),
      op("v_flat", "matmul", {"norm1", "w_v"}),
      op("v", "reshape", {"v_flat"}, R"({"shape": [0, 0, 8, 128]})"),
      op("heads", "flash_attn", {"q", "k", "v"}, R"({"causal": true})"),
      op("merged", "reshape", {"heads"}, R"({"shape": [0, 0, 4096]})"),
      given("w_o", "bfloat16:4096x4096[tp,-]"),
      op("attention", "matmul", {"merged", "w_o"}),
      op("residual", "add", {"x", "attention"}),

      given("w_norm2", "bfloat16:4096"),
      op("norm2", "rms_norm", {"residual", "w_norm2"}),
      given("w_gate", "bfloat16:4096x14336[-,tp]"),
      op("gate", "matmul", {"norm2", "w_gate"}),
      given("w_up", "bfloat16:4096x14336[-,tp]"),
      op("up", "matmul", {"norm2", "w_up"}),
      op("gated", "swiglu", {"gate", "up"}),
      given("w_down", "bfloat16:14336x4096[tp,-]"),
      op("mlp", "matmul", {"gated", "w_down"}),
      op("output", "add", {"residual", "mlp"}),
  };
}

absl::Status Run() {
  ASSIGN_OR_RETURN(const v1::ProcessMesh mesh, cli::ParseMesh(kMesh));
  Tracer tracer(Client(absl::GetFlag(FLAGS_server)), mesh);
  for (const Step& step : LlamaLayer()) {
    const absl::Status status = tracer.Run(step);
    if (!status.ok()) return cli::At(step.name, status);
  }
  std::cout
      << "Llama-3-8B in bfloat16: the embedding and one decoder layer, on "
      << kMesh << "." << kIntroduction << tracer.Report();
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardplan::demo

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("places a Llama-3-8B decoder layer op by op");
  if (absl::ParseCommandLine(argc, argv).size() > 1) {
    std::cerr << "usage: shardplan-demo [--server=HOST:PORT]\n";
    return 1;
  }
  const absl::Status status = shardplan::demo::Run();
  if (status.ok()) return 0;
  shardplan::cli::ReportError(status);
  return 1;
}
