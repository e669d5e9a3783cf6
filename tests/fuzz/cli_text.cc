// All that the command line parses. An input's first line names a parser, and
// the rest is a file's content, or else arguments, one to a line.
#include <google/protobuf/stubs/logging.h>
#include <google/protobuf/util/message_differencer.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cli/field_text.h"
#include "client/cli/json.h"
#include "client/cli/notation.h"
#include "client/cli/one_line_request.h"
#include "client/cli/quantity.h"
#include "client/cli/request_file.h"
#include "client/cli/terminal.h"
#include "shardplan/v1/graph.pb.h"
#include "shardplan/v1/job.pb.h"
#include "tests/fuzz/target.h"

namespace shardplan::fuzz {
namespace {

using ::google::protobuf::util::MessageDifferencer;

bool IsPrintable(absl::string_view text) {
  return cli::PrintablePrefixBytes(text) == text.size();
}

// The command line refuses unprintable arguments before it parses any.
Texts Arguments(absl::string_view text, size_t least) {
  Texts arguments = absl::StrSplit(cli::Printable(text), "\\x0a");
  arguments.resize(std::max(arguments.size(), least));
  return arguments;
}

// A refusal blames the input, and is safe to show.
template <typename Value>
bool Accepted(const absl::StatusOr<Value>& parsed) {
  REQUIRE(parsed.ok() || absl::IsInvalidArgument(parsed.status()));
  REQUIRE(IsPrintable(cli::Printable(parsed.status().message())));
  return parsed.ok();
}

// What was accepted can be sent, and reads back from its JSON.
template <typename Request>
void CheckRequest(const Request& request) {
  Request sent;
  REQUIRE(sent.ParseFromString(request.SerializeAsString()));
  Request reread;
  const auto nowhere = [](size_t) { return std::string(); };
  REQUIRE(cli::ParseJson(cli::ToJson(request), nowhere, reread).ok());
  google::protobuf::util::DefaultFieldComparator comparator;
  comparator.set_treat_nan_as_equal(true);
  MessageDifferencer differencer;
  differencer.set_field_comparator(&comparator);
  REQUIRE(differencer.Compare(request, reread));
}

void CheckReadsBack(const v1::TensorSpec& tensor, const v1::ProcessMesh& mesh) {
  const std::string text = cli::FormatTensor(tensor, mesh);
  const auto reread = cli::ParseTensor(text, mesh);
  REQUIRE(reread.ok() && cli::FormatTensor(*reread, mesh) == text);
  REQUIRE(std::ranges::equal(reread->shape(), tensor.shape()));
  REQUIRE(reread->dist_attr().partial_size() ==
          tensor.dist_attr().partial_size());
}

// MESH TENSOR PLACEMENT
bool RunPlacement(absl::string_view text) {
  const Texts arguments = Arguments(text, 3);
  const auto mesh = cli::ParseMesh(arguments[0]);
  if (!Accepted(mesh)) return false;
  REQUIRE(MessageDifferencer::Equals(
      cli::ParseMesh(cli::FormatMesh(*mesh)).value(), *mesh));
  auto tensor = cli::ParseTensor(arguments[1], *mesh);
  if (!Accepted(tensor)) return false;
  CheckReadsBack(*tensor, *mesh);
  const auto placement = cli::ParsePlacement(arguments[2], *tensor, *mesh);
  if (!Accepted(placement) || tensor->absent()) return false;
  *tensor->mutable_dist_attr() = *placement;
  CheckReadsBack(*tensor, *mesh);
  return true;
}

// MESH OP ARGUMENT...
bool RunCall(absl::string_view text) {
  const Texts arguments = Arguments(text, 2);
  v1::ListRulesResponse rules;
  rules.add_rules()->set_op("sum");
  v1::ListRulesResponse::Attr& axis = *rules.mutable_rules(0)->add_attrs();
  axis.set_name("axis");
  axis.set_type("int[]");
  const auto line =
      cli::ReadOneLineRequest(absl::MakeConstSpan(arguments).subspan(1),
                              arguments[0], /*reverse=*/false, rules);
  if (Accepted(line)) CheckRequest(line->request);
  return line.ok();
}

bool RunProcessIds(absl::string_view text) {
  const auto ids = cli::ParseProcessIds(Arguments(text, 1)[0]);
  if (!Accepted(ids)) return false;
  REQUIRE(cli::ParseProcessIds(absl::StrJoin(*ids, ",")) == ids);
  return true;
}

bool IsRate(double rate) { return std::isfinite(rate) && rate > 0; }

// Formatting keeps three digits.
bool IsNear(const absl::StatusOr<double>& reread, double value) {
  return reread.ok() && std::abs(*reread - value) <= value / 100;
}

bool RunQuantity(absl::string_view arguments) {
  const std::string text = Arguments(arguments, 1)[0];
  const auto bytes = cli::ParseBytes(text);
  if (Accepted(bytes) && *bytes >= 1) {
    REQUIRE(IsNear(cli::ParseBytes(cli::FormatBytes(*bytes)), *bytes));
  }
  const auto seconds = cli::ParseSeconds(text);
  if (Accepted(seconds) && *seconds >= 1e-9) {
    REQUIRE(IsNear(cli::ParseSeconds(cli::FormatSeconds(*seconds)), *seconds));
  }
  const auto flops = cli::ParseFlops(text);
  REQUIRE(!Accepted(flops) || IsRate(*flops));
  const auto budget = cli::ParseBudget(text);
  REQUIRE(!Accepted(budget) || *budget > 0 || text == "none");
  const auto links = cli::ParseLinks(text);
  if (!Accepted(links)) return budget.ok() || seconds.ok() || flops.ok();
  for (const v1::Cluster::Link& link : *links) {
    REQUIRE(IsRate(link.bytes_per_second()));
    REQUIRE(link.latency_seconds() == 0 || IsRate(link.latency_seconds()));
  }
  return true;
}

// MEASURED_LAYOUT SUSTAINED
bool RunFields(absl::string_view text) {
  const Texts arguments = Arguments(text, 2);
  v1::PlanJobRequest request;
  absl::Status status = cli::SetField("measured.layout", arguments[0], request);
  status.Update(cli::SetField("sustained", arguments[1], request));
  REQUIRE(status.ok() || absl::IsInvalidArgument(status));
  CheckRequest(request);
  return status.ok();
}

using Dialect = cli::RequestFile::Dialect;

template <typename Request, Dialect kDialect = Dialect::kProtobuf>
bool RunFile(absl::string_view content) {
  const int descriptor = memfd_create("request", 0);
  REQUIRE(write(descriptor, content.data(), content.size()) ==
          std::ssize(content));
  const std::string path = absl::StrCat("/proc/self/fd/", descriptor);
  const auto file = cli::RequestFile::Read(path, kDialect);
  close(descriptor);
  if (!Accepted(file)) return false;
  size_t accepted = 0;
  for (size_t i = 0; i < file->size(); ++i) {
    Request request;
    const absl::Status status = file->Parse(i, request);
    if (status.ok()) {
      CheckRequest(request);
      ++accepted;
    } else {
      REQUIRE(absl::IsInvalidArgument(status) &&
              absl::StartsWith(status.message(), path));
    }
  }
  return accepted == file->size();
}

constexpr std::pair<absl::string_view, bool (*)(absl::string_view)> kParsers[] =
    {{"placement", RunPlacement},
     {"call", RunCall},
     {"ids", RunProcessIds},
     {"quantity", RunQuantity},
     {"fields", RunFields},
     {"job", RunFile<v1::PlanJobRequest, Dialect::kPython>},
     {"infer", RunFile<v1::InferSpmdRequest>},
     {"plan", RunFile<v1::PlanGraphRequest>}};

bool Run(absl::string_view input) {
  const google::protobuf::LogSilencer silencer;
  const std::pair<absl::string_view, absl::string_view> lines =
      absl::StrSplit(input, absl::MaxSplits('\n', 1));
  for (const auto& [name, run] : kParsers) {
    if (name == lines.first) return run(lines.second);
  }
  return false;
}

Texts Seeds() {
  return {
      "placement\ndp=4,tp=8\n64x4096[dp,tp]\n[-,dp] sum(tp)",
      "placement\n4x8x2\nbfloat16:?x8[0+2,-1] avg(1)\nmax(0,1)",
      "placement\né=2, 網=3\nbool:scalar any(é)\nbool:scalar all(網)",
      "placement\n2\n3x5\n3x5[0,-]",
      "call\ndp=2\nsum\n8x4[dp,-]\naxis=-1\nkeepdim=true\noutputs\n8x1",
      "call\n2x2\nop\nabsent\na=[0, 9007199254740992]\nb=ij,jk->ik\nc=-inf",
      "call\n2\nop\na=.5e3\nb=\"7\"\nc={\"d\": [null, false]}",
      "ids\n0, 9,31",
      "quantity\n1.5 GiB",
      "quantity\n20us",
      "quantity\n7e14",
      "quantity\nnone",
      "quantity\n5e+1GB/s+20us,3TB/s",
      "fields\nstage-layers=9,8,recompute=full\nnode_share=0.5",
      "fields\nsequence_parallel=no\nnode_share=0.5,launch_seconds=20us",
      R"(job
         {"model": {"a": [-Infinity, NaN], "b": "NaN"}, "global_batch": 8})",
      "infer\n\xef\xbb\xbf{\"op\": \"relu\"}\r\n\r\n{\"explain\": true}\r\n",
      R"(infer
         {"op": "é\u00e9\n", "processMesh": {"shape": [2, "4"], "dim_names": ["a"]},
          "inputs": [{"shape": [8], "dist_attr": {"dims_mapping": [0],
                      "partial": [{"mesh_dim": 1, "reduce": "SUM"}]}}],
          "attrs": {"axis": [1, 1152921504606846976], 'p': 0.5, "s": "x"},
          "custom_rules": [{"sizes": {"d": 128}}], "policy": "CHEAPEST"})",
      R"(plan
         {"cluster": {"links": [{"bytes_per_second": 50e9}], "memory_bytes": 4e9},
          "graph": {"inputs": [{"name": "x", "tensor": {}, "parameter": true}],
                    "nodes": [{"inputs": ["x"], "attrs": {"a": {"b": null}}}],
                    "pins": [{"tensor": "x", "open_mesh_dims": [0]}]},
          "training": {"loss": "x"}, "relative_gap": "NaN"})"};
}

Texts Words() {
  return absl::StrSplit(
      "scalar absent outputs float32: sum( prod( min( ? -1 0x e+ e- inf nan "
      "Infinity null true [[ ]] {} \\u \\ud83d \\udc00 \\\" \xef\xbb\xbf "
      "\xff\xfe \xe2\x80\xae 2147483648 9007199254740993 9223372036854775807 "
      "18446744073709551616 1e308 1e-320 kB TiB /s ns ms "
      "\"multi_dims_mapping\" "
      "\"meshDims\" \"output_specs\" \"process_ids\" \"direction\"",
      ' ');
}

}  // namespace

const Target kCliText = {Run, Seeds, Words};

}  // namespace shardplan::fuzz
