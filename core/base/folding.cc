#include "core/base/folding.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace shardplan {
namespace {

// Folding takes a pass per number, so any further ones stay part of the text.
constexpr size_t kMostNumbers = 8;

// What stands before, between and after a name's numbers.
using Stem = std::vector<absl::string_view>;

// The names of one stem whose i-th number is any of numbers[i].
struct Product {
  int kind;
  int first;
  std::vector<std::vector<int64_t>> numbers;
};

// Leading zeros stay in the stem, so that every name can be written back.
Stem TakeNumbers(absl::string_view name, Product& product) {
  constexpr absl::string_view kDigits = "0123456789";
  Stem stem;
  size_t end = 0;
  while (stem.size() < kMostNumbers) {
    size_t start = name.find_first_of(kDigits, end);
    if (start == name.npos) break;
    end = std::min(name.find_first_not_of(kDigits, start), name.size());
    start = std::min(name.find_first_not_of('0', start), end - 1);
    int64_t number = 0;
    if (!absl::SimpleAtoi(name.substr(start, end - start), &number)) continue;
    stem.push_back(name.substr(0, start));
    product.numbers.push_back({number});
    name.remove_prefix(std::exchange(end, 0));
  }
  stem.push_back(name);
  return stem;
}

// Joins the products that agree in all but their numbers at `position`.
void JoinAt(size_t position, std::vector<Product>& products) {
  std::vector<Product> joined;
  absl::flat_hash_map<std::pair<int, decltype(Product::numbers)>, size_t> found;
  for (Product& product : products) {
    const std::vector<int64_t> own =
        std::exchange(product.numbers[position], {});
    const auto [entry, added] =
        found.try_emplace({product.kind, product.numbers}, joined.size());
    if (added) joined.push_back(std::move(product));
    std::vector<int64_t>& all = joined[entry->second].numbers[position];
    all.insert(all.end(), own.begin(), own.end());
  }
  for (Product& product : joined) std::ranges::sort(product.numbers[position]);
  products = std::move(joined);
}

Folded Write(const Stem& stem, const Product& product) {
  Folded folded = {std::string{stem[0]}, product.first, 1};
  for (size_t i = 0; i < product.numbers.size(); ++i) {
    const std::vector<int64_t>& numbers = product.numbers[i];
    const bool several = numbers.size() > 1;
    absl::StrAppend(&folded.pattern, several ? "{" : "", FoldNumbers(numbers),
                    several ? "}" : "", stem[i + 1]);
    folded.count *= static_cast<int>(numbers.size());
  }
  return folded;
}

}  // namespace

std::string FoldNumbers(absl::Span<const int64_t> numbers, int width) {
  std::string text;
  while (!numbers.empty()) {
    const int64_t step = numbers.size() > 1 ? numbers[1] - numbers[0] : 0;
    size_t run = 1;
    while (step > 0 && run < numbers.size() &&
           numbers[run] - numbers[run - 1] == step) {
      ++run;
    }
    absl::StrAppendFormat(&text, "%s%0*d", text.empty() ? "" : ",", width,
                          numbers[0]);
    // A shorter run is easier to read in full.
    if (run < (step == 1 ? 3 : 5)) {
      run = 1;
    } else {
      absl::StrAppendFormat(&text, "..%0*d", width, numbers[run - 1]);
      if (step > 1) absl::StrAppend(&text, "..", step);
    }
    numbers.remove_prefix(run);
  }
  return text;
}

std::vector<Folded> FoldNames(absl::Span<const Named> names) {
  std::vector<std::pair<Stem, std::vector<Product>>> families;
  absl::flat_hash_map<Stem, size_t> found;
  for (const Named& named : names) {
    Product product = {named.kind, static_cast<int>(&named - names.data())};
    const Stem stem = TakeNumbers(named.name, product);
    const auto [entry, added] = found.try_emplace(stem, families.size());
    if (added) families.push_back({stem, {}});
    families[entry->second].second.push_back(std::move(product));
  }
  std::vector<Folded> folded;
  for (auto& [stem, products] : families) {
    for (size_t i = 0; i + 1 < stem.size(); ++i) JoinAt(i, products);
    for (const Product& product : products)
      folded.push_back(Write(stem, product));
  }
  return folded;
}

}  // namespace shardplan
