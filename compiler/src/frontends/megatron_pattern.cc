// The Python that Megatron evaluates for a pattern of layers: numbers, lists, `+`, `*` and
// brackets.
#include <fmt/format.h>

#include <algorithm>

#include "frontends/megatron_job.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

struct Term {
  std::optional<int64_t> number;
  std::vector<bool> list;  // if it is no number
};

class PatternReader {
 public:
  PatternReader(std::string text, Location where)
      : text_(std::move(text)), where_(std::move(where)) {
    std::erase(text_, ' ');
  }

  std::vector<bool> Read() {
    Term term = Sum(0);
    Require(at_ == text_.size() && !term.number);
    return std::move(term.list);
  }

 private:
  void Require(bool holds) const {
    if (holds) return;
    Refuse(where_,
           fmt::format("{} is {}, which is no list with a 0 or 1 for each layer", where_.label,
                       Quoted(text_)),
           "write lists of 0 and 1 with `+`, `*` and brackets, as in ([0]*3+[1]*58)");
  }

  bool Take(char c) {
    const bool found = at_ < text_.size() && text_[at_] == c;
    at_ += found ? 1 : 0;
    return found;
  }

  Term Number(int64_t number) const {
    Require(number >= 0 && number <= limits::kLayers);
    return {number};
  }

  Term Sum(int depth) {
    Require(depth < limits::kExpressionDepth);
    Term sum = Product(depth);
    while (Take('+')) {
      const Term next = Product(depth);
      Require(!sum.number == !next.number && std::ssize(sum.list) <= limits::kLayers);
      if (sum.number) sum = Number(*sum.number + *next.number);
      sum.list.insert(sum.list.end(), next.list.begin(), next.list.end());
    }
    return sum;
  }

  Term Product(int depth) {
    Term product = Atom(depth);
    while (Take('*')) {
      Term factor = Atom(depth);
      if (!factor.number) std::swap(product, factor);
      Require(factor.number && *factor.number * std::ssize(product.list) <= limits::kLayers);
      Term next = product.number ? Number(*product.number * *factor.number) : Term();
      for (int64_t i = 0; !product.list.empty() && i < *factor.number; ++i)
        next.list.insert(next.list.end(), product.list.begin(), product.list.end());
      product = std::move(next);
    }
    return product;
  }

  Term Atom(int depth) {
    Term term;
    if (Take('(')) {
      term = Sum(depth + 1);
      Require(Take(')'));
    } else if (Take('[')) {
      while (!Take(']')) {
        const int64_t member = Sum(depth + 1).number.value_or(2);
        Require(member <= 1 && (Take(',') || text_.compare(at_, 1, "]") == 0));
        term.list.push_back(member == 1);
      }
    } else {
      const size_t end = std::min(text_.size(), text_.find_first_not_of("0123456789", at_));
      term = Number(ParseInteger(text_.substr(at_, end - at_)).value_or(-1));
      at_ = end;
    }
    return term;
  }

  std::string text_;
  Location where_;
  size_t at_ = 0;
};

}  // namespace

std::vector<bool> LayerPattern(MegatronJob& job, const std::string& name, int64_t layers) {
  std::string text;
  for (const std::string& value : job.Values(name)) text += value;
  std::vector<bool> pattern = PatternReader(text, job.Where(name)).Read();
  if (std::ssize(pattern) != layers) {
    job.Reject(name,
               fmt::format("--{} has {}, but the model has {}", name,
                           Count(std::ssize(pattern), "entry", "entries"), Count(layers, "layer")),
               "give one entry for each layer");
  }
  return pattern;
}

}  // namespace ppc::importer
