#include "client/cli/pipeline_text.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/notation.h"
#include "client/cli/quantity.h"
#include "client/cli/terminal.h"

namespace shardplan::cli {
namespace {

using Pipeline = v1::PlanGraphResponse::Pipeline;

// "0..2,5" for {5, 0, 1, 2}.
std::string FormatRuns(std::vector<int32_t> numbers) {
  absl::c_sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  std::string text;
  for (size_t first = 0, end = 0; first < numbers.size(); first = end) {
    for (++end; end < numbers.size(); ++end) {
      if (numbers[end] != numbers[end - 1] + 1) break;
    }
    absl::StrAppend(&text, first == 0 ? "" : ",", numbers[first]);
    if (end > first + 1) absl::StrAppend(&text, "..", numbers[end - 1]);
  }
  return text;
}

std::string FormatStages(const Pipeline& pipeline) {
  std::vector<std::vector<std::string>> segments(pipeline.stages_size());
  for (const Pipeline::Chunk& chunk : pipeline.chunks()) {
    std::vector<int32_t> run(chunk.segment_count());
    absl::c_iota(run, chunk.first_segment());
    segments.at(chunk.stage()).push_back(FormatRuns(std::move(run)));
  }
  Table rows = {{"stage", "segments", "sent", "time", "peak memory"}};
  for (int stage = 0; stage < pipeline.stages_size(); ++stage) {
    const v1::PlanGraphResponse& plan = pipeline.stages(stage).plan();
    rows.push_back({absl::StrCat(stage), absl::StrJoin(segments[stage], ","),
                    FormatBytes(plan.cost().bytes_sent()),
                    FormatSeconds(plan.cost().seconds()),
                    FormatBytes(plan.peak_memory_bytes())});
  }
  return "\nStages\n" + FormatTable(std::move(rows), "  ");
}

std::string FormatTransfers(const Pipeline& pipeline,
                            const v1::ProcessMesh& mesh) {
  struct Alike {
    std::vector<std::string> cells;
    int distance;
    std::vector<int32_t> from = {}, to = {};
  };
  std::vector<Alike> sets;
  for (const Pipeline::Transfer& transfer : pipeline.transfers()) {
    const v1::PlanGraphResponse::Output& sent =
        pipeline.stages(pipeline.chunks(transfer.from_chunk()).stage())
            .plan()
            .outputs(transfer.output());
    const int distance = transfer.to_chunk() - transfer.from_chunk();
    std::vector<std::string> cells = {distance > 0 ? "forward" : "backward",
                                      FormatTensor(sent.tensor(), mesh),
                                      FormatBytes(sent.send().bytes_sent()),
                                      FormatSeconds(sent.send().seconds())};
    auto set = absl::c_find_if(sets, [&](const Alike& other) {
      return other.distance == distance && other.cells == cells;
    });
    if (set == sets.end()) {
      set = sets.insert(set, {.cells = std::move(cells), .distance = distance});
    }
    set->from.push_back(transfer.from_chunk());
    set->to.push_back(transfer.to_chunk());
  }
  if (sets.empty()) return "";
  Table rows = {{"from chunk", "to chunk", "count", "pass", "tensor",
                 "sent by each", "time of each"}};
  for (const Alike& set : sets) {
    rows.push_back({FormatRuns(set.from), FormatRuns(set.to),
                    absl::StrCat(set.from.size())});
    rows.back().insert(rows.back().end(), set.cells.begin(), set.cells.end());
  }
  return "\nTransfers of each microbatch\n" +
         FormatTable(std::move(rows), "  ");
}

std::string FormatTiedParameters(const Pipeline& pipeline) {
  if (pipeline.tied_parameters().empty()) return "";
  Table rows = {{"name", "stored by chunks"}};
  for (const Pipeline::TiedParameter& tied : pipeline.tied_parameters()) {
    rows.push_back({tied.name(), absl::StrJoin(tied.chunks(), ",")});
  }
  return "\nTied parameters\n" + FormatTable(std::move(rows), "  ");
}

}  // namespace

std::string FormatPipeline(const Pipeline& pipeline,
                           const v1::ProcessMesh& mesh) {
  return absl::StrCat(FormatStages(pipeline), FormatTransfers(pipeline, mesh),
                      FormatTiedParameters(pipeline));
}

}  // namespace shardplan::cli
