#include "client/cli/job_text.h"

#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cli/quantity.h"
#include "client/cli/summary_text.h"
#include "client/cli/terminal.h"
#include "core/base/counted.h"

namespace shardplan::cli {
namespace {

using Answer = v1::PlanJobResponse;
using Candidate = Answer::Candidate;

// "4,194,304".
std::string Grouped(double count) {
  std::string digits = absl::StrFormat("%.0f", count);
  for (size_t end = digits.size(); end > 3; end -= 3) {
    digits.insert(end - 3, 1, ',');
  }
  return digits;
}

std::string Percent(double share, int decimals = 1) {
  return absl::StrFormat("%.*f%%", decimals, 100 * share);
}

std::string FormatTrainer(const v1::Trainer& trainer) {
  const bool data = trainer.overlap_data_parallel();
  const bool tensor = trainer.overlap_tensor_parallel();
  return absl::StrCat(trainer.name(), ", with ", trainer.gradient_dtype(),
                      " gradients, ", trainer.fused() ? "fused" : "unfused",
                      " ops and ",
                      data && tensor ? "data- and tensor-parallel"
                      : data         ? "data-parallel"
                      : tensor       ? "tensor-parallel"
                                     : "no",
                      " overlap");
}

std::string FormatQuestion(const v1::PlanJobRequest& request,
                           const Answer& answer) {
  return FormatTable(
      {{"model", answer.model().description()},
       {"hardware", answer.hardware()},
       {"budget",
        FormatBytes(answer.memory_budget_bytes()) + " on each device"},
       {"batch", absl::StrCat(Grouped(request.global_batch()), " x ",
                              Grouped(request.sequence_length()), " tokens")},
       {"trainer", FormatTrainer(answer.trainer())}},
      "  ");
}

struct Degree {
  absl::string_view heading;
  absl::string_view name;
  int32_t (v1::Layout::*of)() const;
  bool always_shown = false;  // Otherwise only if it is above 1 somewhere.
};

constexpr Degree kDegrees[] = {
    {"DP", "data", &v1::Layout::data, true},
    {"TP", "tensor", &v1::Layout::tensor, true},
    {"CP", "context", &v1::Layout::context},
    {"PP", "pipeline", &v1::Layout::pipeline, true},
    {"VP", "virtual_stages", &v1::Layout::virtual_stages},
    {"EP", "expert", &v1::Layout::expert},
    {"ETP", "expert_tensor", &v1::Layout::expert_tensor},
    {"MB", "micro_batch", &v1::Layout::micro_batch, true}};

std::string FormatLayouts(const Answer& answer) {
  const auto& candidates = answer.candidates();
  Table rows = {{"#"}};
  std::string legend;
  std::vector<Degree> shown;
  for (const Degree& degree : kDegrees) {
    if (degree.always_shown || absl::c_any_of(candidates, [&](const auto& c) {
          return (c.layout().*degree.of)() > 1;
        })) {
      shown.push_back(degree);
      rows[0].emplace_back(degree.heading);
      absl::StrAppend(&legend, degree.heading, "=", degree.name, ", ");
    }
  }
  rows[0].insert(rows[0].end(), {"SP", "ZeRO", "recompute", "tokens/s", "MFU",
                                 "step", "memory", "fits"});
  std::vector<size_t> not_runnable;
  for (const Candidate& candidate : candidates) {
    const v1::Layout& layout = candidate.layout();
    if (!candidate.runnable()) not_runnable.push_back(rows.size());
    std::vector<std::string> row = {absl::StrCat(rows.size())};
    for (const Degree& degree : shown) {
      row.push_back(absl::StrCat((layout.*degree.of)()));
    }
    row.insert(
        row.end(),
        {layout.sequence_parallel() ? "yes" : "no", absl::StrCat(layout.zero()),
         absl::AsciiStrToLower(v1::Layout::Recompute_Name(layout.recompute())),
         Grouped(candidate.tokens_per_second()), Percent(candidate.mfu()),
         FormatSeconds(candidate.step_seconds()),
         FormatBytes(candidate.peak_memory_bytes()),
         candidate.fits() ? "yes" : "no"});
    rows.push_back(std::move(row));
  }
  std::string text = FormatTable(std::move(rows), "  ") +
                     FormatParagraph(legend + "SP=sequence_parallel");
  if (not_runnable.empty()) return text;
  return text + FormatParagraph(absl::StrCat(
                    answer.trainer().name(), " cannot run ",
                    not_runnable.size() == 1 ? "layout " : "layouts ",
                    absl::StrJoin(not_runnable, ", "), "."));
}

std::string FormatTime(const Candidate& candidate) {
  Table rows;
  const auto add = [&](const std::string& name, double seconds) {
    if (seconds == 0) return;
    rows.push_back(
        {name,
         absl::StrCat(seconds < 0 ? "-" : "", FormatSeconds(std::abs(seconds))),
         Percent(seconds / candidate.step_seconds())});
  };
  for (const auto& [name, cost] : TimeByKind(candidate.time())) {
    // In a named layout, each kind of resharding is that of some parallelism.
    add(absl::StrReplaceAll(name, {{"resharding activations",
                                    "tensor, context and expert traffic"},
                                   {"resharding", "data-parallel traffic of"}}),
        cost.seconds());
  }
  add(candidate.stages_size() > 1 ? "waiting for stages or the host"
                                  : "waiting for the host",
      candidate.cost().idle_seconds());
  add("hidden by overlap", -candidate.cost().hidden_seconds());
  rows.push_back({"step", FormatSeconds(candidate.step_seconds())});
  return FormatTable(std::move(rows), "  ");
}

// Of many stages, it shows the two at each end and the fullest.
std::string FormatMemory(const Candidate& candidate) {
  constexpr int kMostRows = 8;
  const auto& stages = candidate.stages();
  const auto fullest =
      absl::c_max_element(stages, [](const auto& a, const auto& b) {
        return a.peak_memory_bytes() < b.peak_memory_bytes();
      });
  Table rows = {{"stage", "layers"}};
  for (const auto& [name, bytes] : MemoryByKind({})) rows[0].emplace_back(name);
  rows[0].emplace_back("total");
  for (int stage = 0; stage < stages.size(); ++stage) {
    if (stages.size() > kMostRows && stage >= 2 && stage < stages.size() - 2 &&
        stage != fullest - stages.begin()) {
      if (rows.back().size() > 1) rows.push_back({"..."});
      continue;
    }
    int64_t layers = 0;
    const auto& counts = candidate.layout().stage_layers();
    for (int i = stage; i < counts.size(); i += stages.size()) {
      layers += counts[i];
    }
    rows.push_back({absl::StrCat(stage), absl::StrCat(layers)});
    for (const auto& [name, bytes] : MemoryByKind(stages[stage].memory())) {
      rows.back().push_back(FormatBytes(bytes));
    }
    rows.back().push_back(FormatBytes(stages[stage].peak_memory_bytes()));
  }
  return FormatTable(std::move(rows), "  ");
}

std::string FormatFreePlan(const Answer& answer) {
  if (!answer.has_free_plan()) return "";
  const Answer::FreePlan& free = answer.free_plan();
  return FormatParagraph(absl::StrCat(
             "With every tensor placed freely on the devices of layout ",
             free.candidate() + 1, ", a step takes ",
             FormatSeconds(free.step_seconds()), " and ",
             FormatBytes(free.peak_memory_bytes()), ". That saves ",
             Percent(free.gain()), " of layout 1's time.")) +
         FormatParagraphs(free.parallelism());
}

std::string FormatExpectations(const v1::PlanJobRequest& request,
                               const Answer& answer) {
  std::vector<std::string> sentences = {
      absl::StrCat("On published runs, half of the step times are within ",
                   Percent(answer.median_error(), 0),
                   " of what was measured, and 9 in 10 are within ",
                   Percent(answer.high_error(), 0), ".")};
  if (!answer.candidates(0).fits()) {
    const bool fixed = request.layout().ByteSizeLong() > 0;
    sentences.push_back(absl::StrCat(
        fixed ? "No layout with the fixed fields fits." : "No layout fits.",
        answer.devices_needed() > 0
            ? absl::StrCat(" One would on ", answer.devices_needed(),
                           " devices.")
        : fixed ? ""
                : " None was found that would on more devices."));
  }
  return FormatParagraphs(sentences);
}

}  // namespace

std::string FormatJob(const v1::PlanJobRequest& request, const Answer& answer,
                      int shown) {
  const Candidate& candidate = answer.candidates(shown);
  const std::string of = absl::StrCat(" of layout ", shown + 1);
  return absl::StrCat(
      "Job\n", FormatQuestion(request, answer),
      Section(answer.candidates(0).fits() ? "Layouts, quickest first"
                                          : "Layouts, least memory first",
              FormatLayouts(answer)),
      Section(absl::StrCat("Layout ", shown + 1),
              FormatParagraphs(candidate.parallelism())),
      Section(
          absl::StrCat(
              "Time", of, ", in ",
              Counted(candidate.microbatches(), "microbatch", "microbatches"),
              candidate.stages_size() > 1 ? " on the busiest stage" : ""),
          FormatTime(candidate)),
      Section(absl::StrCat("Memory", of, ", on a device at its peak"),
              FormatMemory(candidate)),
      Section("Free plan", FormatFreePlan(answer)),
      Section("What to expect", FormatExpectations(request, answer)),
      Section("Assumptions", FormatParagraphs(answer.assumptions())),
      Section(absl::StrCat("Config", of, " for ", answer.trainer().name()),
              candidate.fits() || !candidate.runnable()
                  ? FormatConfig(candidate)
                  : ""));
}

std::string FormatConfig(const Candidate& candidate) {
  std::string text;
  for (const absl::string_view line :
       absl::StrSplit(absl::StripSuffix(candidate.config(), "\n"), '\n')) {
    absl::StrAppend(&text, Printable(line), "\n");
  }
  return text;
}

}  // namespace shardplan::cli
