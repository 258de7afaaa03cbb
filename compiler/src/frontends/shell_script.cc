// Follows the flow of a launch script. Both sides of a condition that is not known are followed,
// and what then differs is in doubt.
#include "frontends/shell_script.h"

#include <fmt/format.h>

#include "frontends/shell_conditions.h"
#include "frontends/shell_reader.h"

namespace ppc::importer {
namespace shell {
namespace {

using Kind = Command::Kind;

// A longer loop is taken to run an unknown number of times.
constexpr size_t kMostRounds = 128;

}  // namespace

Reader::Reader(const std::map<std::string, std::string>& given, ShellScript& script)
    : script_(script),
      doubts_(script.doubts),
      variables_(given, script),
      expander_(variables_, script,
                [this](const Commands& commands) { return OutputOf(commands); }) {}

void Reader::Read(const std::string& text, const std::string& file) {
  open_files_.push_back(file);
  const ShellText code = TextOf(text, file);
  script_.directives = ReadSlurmDirectives(code);
  SetSlurmVariables();
  Run(Keep(code));
  if (submitted_) script_.directives = *submitted_;
  for (const auto& [name, variable] : variables_.state.variables) {
    if (!copied_.contains(name) && !IsNote(name))
      script_.unused.push_back(SplitAtSpaces(JoinWithSpaces(variable->items)));
  }
}

Truth Reader::Run(std::span<const Command> commands) {
  Truth status{true};
  for (const Command& command : commands) {
    if (!variables_.state.live) break;
    const bool after_and = command.link == Command::Link::kAnd;
    const Truth runs = command.link == Command::Link::kNone ? Truth{true}
                       : after_and                          ? status
                                                            : !status;
    if (runs.Is(true) || GivesDefault(runs, {&command, 1})) {
      status = Run(command);
    } else if (runs.doubt != 0) {
      Paths ends;
      const Truth next = RunMaybe(runs.doubt, ends, [&] { return Run(command); });
      variables_.Resume(std::move(ends));
      status = after_and ? doubts_.Both(status, next) : doubts_.Either(status, next);
    }
  }
  return status;
}

Truth Reader::Run(const Command& command) {
  constexpr int kDeepest = 100;
  if (command.at.line != 0) variables_.at = command.at;
  variables_.Spend(10);
  if (++depth_ > kDeepest) {
    Refuse(script_.Place(variables_.at),
           fmt::format("the script's calls are nested more than {} deep", kDeepest),
           "put the flags in a file of their own");
  }
  Truth status;
  if (command.file.empty()) {
    ShellText* const output = std::exchange(output_, command.redirected ? nullptr : output_);
    status = command.kind == Kind::kSimple ? RunSimple(command) : RunCompound(command);
    output_ = output;
  } else {
    const ShellText path = expander_.Joined(command.file);
    ShellText text;
    status = RunInto(command, text);
    Write(path, std::move(text), command.appends);
  }
  --depth_;
  return command.negated ? !status : status;
}

// For a file or a pipe.
Truth Reader::RunInto(const Command& command, ShellText& output) {
  const bool only_prints = command.kind == Kind::kSimple && !command.words.empty() &&
                           IsAmong(PlainText(command.words[0]), {"cat", "echo"});
  ShellText* const outer = std::exchange(output_, &output);
  const ShellText* const sure = std::exchange(sure_output_, only_prints ? &output : nullptr);
  const size_t jumps = std::exchange(jumps_, 0);
  const Truth status = command.kind == Kind::kSimple ? RunSimple(command) : RunCompound(command);
  jumps_ += jumps;
  sure_output_ = sure;
  output_ = outer;
  return status;
}

Truth Reader::RunCompound(const Command& command) {
  switch (command.kind) {
    case Kind::kTest: {
      ShellWords words;
      for (const Word& word : command.words) words.push_back(expander_.Joined(word));
      return Test(words, true, variables_, doubts_);
    }
    case Kind::kArithmetic: {
      const ShellText value = Calculate(expander_.Joined(command.words[0]), variables_, doubts_);
      return {Spell(value) != "0", DoubtOf(value)};
    }
    case Kind::kIf:
      return RunIf(command);
    case Kind::kCase:
      return RunCase(command);
    case Kind::kGroup:
      return Run(command.body);
    case Kind::kSubshell:
      return InSubshell([&] { return Run(command.body); });
    case Kind::kPipeline:
      return RunPipeline(command);
    case Kind::kWhile:
      RunWhile(command);
      return doubts_.Undecided();
    case Kind::kFor:
      RunFor(command);
      return doubts_.Undecided();
    case Kind::kFunction:
      Define(command);
      return {true};
    default:
      Declare(command);
      return {true};
  }
}

void Reader::Define(const Command& function) {
  auto& bodies = scope_.functions[function.name];
  if (condition_ == 0) bodies.clear();
  bodies.emplace_back(&function, condition_);
}

Truth Reader::Call(const std::string& name, std::span<const ShellText> arguments) {
  const auto bodies = scope_.functions[name];
  if (bodies.size() == 1 && doubts_.Union(condition_, bodies[0].second) == condition_)
    return InFrame(bodies[0].first->body, arguments);
  // Undecided branches have defined it.
  int condition = 0;
  for (const auto& [function, doubt] : bodies) condition = doubts_.Union(condition, doubt);
  Paths ends;
  for (const auto& each : bodies)
    RunMaybe(condition, ends, [&] { return InFrame(each.first->body, arguments); });
  if (bodies[0].second == 0) variables_.state.live = false;  // Else it may have no definition.
  variables_.Resume(std::move(ends));
  return doubts_.Undecided();
}

Truth Reader::RunMaybe(int condition, Paths& ends, const std::function<Truth()>& body) {
  variables_.Spend(variables_.state.variables.size());
  State before = variables_.state;
  const int outer = std::exchange(condition_, doubts_.Union(condition, condition_));
  const Truth status = body();
  ends.condition = doubts_.Union(ends.condition, condition);
  variables_.Leave(ends, condition);
  condition_ = outer;
  variables_.state = std::move(before);
  return status;
}

// `if [ -z "$TP" ]; then TP=2; fi` is a default, like ${TP:=2}.
bool Reader::GivesDefault(Truth test, std::span<const Command> body) {
  if (!test.tests_absence || body.size() != 1 || body[0].assignments.size() != 1 ||
      (body[0].kind == Kind::kSimple && !body[0].words.empty()))
    return false;
  const std::string& name = body[0].assignments[0].name;
  if (doubts_[test.doubt].variables != std::set{name}) return false;
  script_.defaulted.insert(name);
  return true;
}

Truth Reader::RunIf(const Command& command) {
  const int outer = condition_;
  Paths ends;
  Truth status{true};
  for (const Clause& clause : command.clauses) {
    const Truth test = Run(clause.test);
    if (test.Is(true) || (command.clauses.size() == 1 && GivesDefault(test, clause.body))) {
      status = Run(clause.body);
      break;
    }
    if (test.doubt == 0) continue;
    RunMaybe(test.doubt, ends, [&] { return Run(clause.body); });
    condition_ = doubts_.Union(test.doubt, condition_);
  }
  condition_ = outer;
  if (ends.condition != 0) status = {.doubt = ends.condition};
  variables_.Resume(std::move(ends));
  return status;
}

Truth Reader::RunCase(const Command& command) {
  const ShellText subject = expander_.Joined(command.words[0]);
  const std::vector<Clause>& clauses = command.clauses;
  const int outer = condition_;
  Paths ends;
  Truth status{true};
  for (size_t first = 0; first < clauses.size(); ++first) {
    Truth matches{false};
    for (const Word& pattern : clauses[first].patterns)
      matches = doubts_.Either(matches, Matches(subject, expander_.Joined(pattern), doubts_));
    if (matches.Is(false)) continue;
    size_t last = first;
    while (last + 1 < clauses.size() && clauses[last].end == ";&") ++last;
    const bool tests_on = clauses[last].end == ";;&";
    const auto bodies = [&] {
      for (size_t i = first; i <= last; ++i) status = Run(clauses[i].body);
      return status;
    };
    if (matches.doubt == 0) {
      bodies();
      if (!tests_on) break;
      first = last;
      continue;
    }
    RunMaybe(matches.doubt, ends, bodies);
    condition_ = doubts_.Union(matches.doubt, condition_);
    if (tests_on) variables_.Resume(ends);
  }
  condition_ = outer;
  if (ends.condition != 0) status = {.doubt = ends.condition};
  variables_.Resume(std::move(ends));
  return status;
}

void Reader::RunRound(const Commands& body) {
  Run(body);
  variables_.Resume(std::exchange(scope_.loops.back().continued, {}));
}

// A doubt may spread by one variable in each round, so this goes on until it spreads no more.
void Reader::RunUnknownRounds(int condition, const std::function<void()>& round) {
  for (size_t doubted = SIZE_MAX; variables_.state.live;) {
    Paths ends;
    RunMaybe(condition, ends, [&] { return round(), Truth(); });
    variables_.Resume(std::move(ends));
    if (std::exchange(doubted, variables_.CountDoubted()) == variables_.CountDoubted()) break;
  }
}

void Reader::RunWhile(const Command& command) {
  const Clause& clause = command.clauses[0];
  const auto test = [&] {
    const bool outer = std::exchange(expander_.in_loop_test, true);
    const Truth truth = Run(clause.test);
    expander_.in_loop_test = outer;
    return truth;
  };
  const auto round = [&] {
    RunRound(clause.body);
    Run(command.step);
    return test();
  };
  scope_.loops.emplace_back();
  Truth goes_on = test();
  for (size_t count = 0; goes_on.Is(true) && variables_.state.live; ++count) {
    const bool may_have_ended = scope_.loops.back().broken.state.live;
    goes_on = count == kMostRounds || may_have_ended ? doubts_.Undecided() : round();
  }
  if (goes_on.doubt != 0) RunUnknownRounds(goes_on.doubt, round);
  variables_.Resume(std::move(scope_.loops.back().broken));
  scope_.loops.pop_back();
}

void Reader::RunFor(const Command& command) {
  const bool outer = std::exchange(expander_.in_loop_test, true);
  const ShellWords items = expander_.Fields(command.words);
  expander_.in_loop_test = outer;
  const ShellText all = JoinWithSpaces(items);
  const bool has_pattern = std::ranges::any_of(all, [](ShellChar each) {
    return !each.quoted && std::string_view("*?[{").find(each.c) != std::string_view::npos;
  });
  scope_.loops.emplace_back();
  if (DoubtOf(all) == 0 && !has_pattern && items.size() <= kMostRounds) {
    for (const ShellText& item : items) {
      if (!variables_.state.live) break;
      variables_.Assign(command.name, item);
      RunRound(command.body);
    }
  } else {
    Doubt why = doubts_[doubts_.Union(all)];
    if (why.reason.empty()) why.reason = fmt::format("${} is set by `for`", command.name);
    if (HoldsFlags(all)) why.kind = Doubt::Kind::kAnything;
    if (why.kind == Doubt::Kind::kBranch) why.kind = Doubt::Kind::kValue;
    RunUnknownRounds(doubts_.Add(why), [&] {
      variables_.Assign(command.name, variables_.Placeholder("$" + command.name, why));
      RunRound(command.body);
    });
  }
  variables_.Resume(std::move(scope_.loops.back().broken));
  scope_.loops.pop_back();
}

Truth Reader::RunPipeline(const Command& command) {
  ShellText printed;
  for (const Command& stage : command.body) {
    ShellText text;
    variables_.at = stage.at;
    InSubshell([&] { return stage.redirected ? Run(stage) : RunInto(stage, text); });
    printed.insert(printed.end(), text.begin(), text.end());
    piped_ = std::move(text);
  }
  piped_.reset();
  // What filters a number or a host's name, or counts something, prints no flags.
  const bool is_value = std::ranges::any_of(printed, [&](ShellChar each) {
    return each.opaque && each.c == '(' && doubts_.KindOf(each.doubt) == Doubt::Kind::kValue;
  });
  Print(variables_.Placeholder(
      "$(...)",
      {.kind = is_value && !HoldsFlags(printed) ? Doubt::Kind::kValue : Doubt::Kind::kAnything,
       .reason = fmt::format("it is the output of the commands on line {}", command.at.line)}));
  return doubts_.Undecided();
}

Truth Reader::InSubshell(const std::function<Truth()>& body) {
  variables_.Spend(variables_.state.variables.size() + scope_.functions.size() +
                   scope_.exported.size());
  State state = variables_.state;
  Scope scope = scope_;
  scope_.is_top = false;
  const size_t jumps = jumps_;
  const Truth status = body();
  for (const auto& [name, variable] : variables_.state.variables) {
    if (IsNote(name) && name != kFolder) state.variables[name] = variable;  // Files stay.
  }
  variables_.state = std::move(state);
  scope_ = std::move(scope);
  return std::exchange(jumps_, jumps) == jumps ? status : doubts_.Undecided();
}

Truth Reader::InFrame(const Commands& body, std::optional<std::span<const ShellText>> arguments,
                      bool is_function) {
  scope_.frames.push_back({.is_function = is_function});
  if (arguments) {
    Save("@", scope_.frames.back().locals);
    SetArguments(*arguments);
  }
  const bool in_loop_test = std::exchange(expander_.in_loop_test, false);
  Truth status = Run(body);
  expander_.in_loop_test = in_loop_test;
  Frame frame = std::move(scope_.frames.back());
  scope_.frames.pop_back();
  if (frame.status) {
    status =
        frame.returned.condition == condition_ && !variables_.state.live
            ? *frame.status
            : Truth{.doubt = doubts_.Union(frame.returned.condition, doubts_.Undecided().doubt)};
  }
  variables_.Resume(std::move(frame.returned));
  Restore(frame.locals);
  return status;
}

ShellText Reader::OutputOf(const Commands& commands) {
  ShellText printed;
  ShellText* const output = std::exchange(output_, &printed);
  const ShellChar at = variables_.at;
  const int condition = std::exchange(condition_, 0);
  const size_t jumps = std::exchange(jumps_, 0);
  InSubshell([&] { return Run(commands); });
  jumps_ = jumps;
  condition_ = condition;
  variables_.at = at;
  output_ = output;
  while (!printed.empty() && printed.back().c == '\n') printed.pop_back();
  return printed;
}

}  // namespace shell

ShellScript ReadShellScript(const std::string& text, const std::string& file,
                            const std::map<std::string, std::string>& given) {
  ShellScript script{.files = {file}};
  shell::Reader(given, script).Read(text, file);
  return script;
}

}  // namespace ppc::importer
