#include "client/cli/block_grid.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/terminal.h"
#include "core/base/folding.h"

namespace shardplan::cli {
namespace {

constexpr size_t kMostRows = 16;
constexpr size_t kFewestColumns = 3;
constexpr size_t kLineWidth = 100;
constexpr size_t kCellWidth = 24;
constexpr char kElided[] = "...";

// The rows or columns that are drawn. An empty one stands for those left out.
using Shown = std::vector<std::optional<Range>>;

// Keeps the last, which is the one that an uneven cut leaves short.
Shown Elide(const std::set<Range>& ranges, size_t most) {
  Shown shown(ranges.begin(), ranges.end());
  if (shown.size() <= most) return shown;
  shown.erase(shown.begin() + (most - 1), shown.end() - 1);
  shown[most - 2].reset();
  return shown;
}

std::string FormatIds(std::vector<int64_t> ids, size_t width) {
  std::ranges::sort(ids);
  std::string text = FoldNumbers(ids);
  if (text.size() <= width) return text;
  return absl::StrCat(ids[0], " and ", ids.size() - 1, " more");
}

std::string Label(const std::optional<Range>& range) {
  return range.has_value() ? FormatRange(*range) : kElided;
}

class Grid {
 public:
  // A vector's one row has no label.
  void Add(const Block& block) {
    is_matrix_ = block.ranges.size() > 1;
    const Range row = is_matrix_ ? block.ranges.front() : Range{};
    rows_.insert(row);
    columns_.insert(block.ranges.back());
    holders_[{row, block.ranges.back()}].push_back(block.process_id);
  }

  // As many columns as fit a line. Each takes at least 4 characters.
  std::string Draw() const {
    if (holders_.empty()) return "";
    const Shown rows = Elide(rows_, kMostRows);
    for (size_t most = kLineWidth / 4;; --most) {
      std::string text = Draw(rows, Elide(columns_, most));
      const size_t rule = text.find('\n') + 1;
      const size_t width = text.find('\n', rule) - rule;
      if (width <= kLineWidth || most == kFewestColumns) return text;
    }
  }

 private:
  std::string Cell(const std::optional<Range>& row,
                   const std::optional<Range>& column) const {
    if (!row.has_value() || !column.has_value()) return kElided;
    const auto found = holders_.find({*row, *column});
    return found == holders_.end() ? "" : FormatIds(found->second, kCellWidth);
  }

  std::string Draw(const Shown& rows, const Shown& columns) const {
    Table cells = {{""}};
    for (const auto& column : columns) cells[0].push_back(Label(column));
    for (const auto& row : rows) {
      cells.push_back({is_matrix_ ? Label(row) + " " : ""});
      for (const auto& column : columns)
        cells.back().push_back(Cell(row, column));
    }
    std::vector<int> widths(cells[0].size());
    for (const std::vector<std::string>& line : cells) {
      for (size_t i = 0; i < line.size(); ++i) {
        widths[i] = std::max<int>(widths[i], line[i].size());
      }
    }
    std::string rule(2 + widths[0], ' ');
    for (size_t i = 1; i < widths.size(); ++i) {
      rule.append("+").append(widths[i] + 2, '-');
    }
    std::string text;
    for (const std::vector<std::string>& line : cells) {
      const char bar = text.empty() ? ' ' : '|';
      absl::StrAppendFormat(&text, "  %*s", widths[0], line[0]);
      for (size_t i = 1; i < line.size(); ++i) {
        absl::StrAppendFormat(&text, "%c %-*s ", bar, widths[i], line[i]);
      }
      text += bar;
      text.erase(text.find_last_not_of(' ') + 1);
      absl::StrAppend(&text, "\n", rule, "+\n");
    }
    return text;
  }

  bool is_matrix_ = false;
  std::set<Range> rows_;
  std::set<Range> columns_;
  std::map<std::pair<Range, Range>, std::vector<int64_t>> holders_;
};

}  // namespace

std::string FormatRange(const Range& range) {
  if (range.size < 0) return ":";
  return absl::StrCat(range.offset, ":", range.offset + range.size);
}

std::string DrawBlocks(absl::Span<const Block> blocks) {
  Grid grid;
  std::vector<int64_t> idle;
  for (const Block& block : blocks) {
    if (block.ranges.empty() || block.ranges.front().size == 0 ||
        block.ranges.back().size == 0) {
      idle.push_back(block.process_id);
    } else {
      grid.Add(block);
    }
  }
  std::string text = grid.Draw();
  if (!idle.empty()) {
    absl::StrAppend(&text, "  empty on ",
                    FormatIds(std::move(idle), 3 * kCellWidth), "\n");
  }
  return text;
}

}  // namespace shardplan::cli
