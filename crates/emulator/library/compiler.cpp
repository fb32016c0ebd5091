// NVRTC and modules. A "cubin" is a program's source with its headers; g++ turns each kernel into a shared object,
// which is cached beside this library under the hash of all that went into it.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "library.h"

namespace {

using std::string;

const string kRoot = EMULATOR_ROOT, kLibrary = EMULATOR_LIBRARY;
// OUT_DIR is target/PROFILE/build/PACKAGE/out, and every build of the library shares the cache.
const string kCache = kLibrary.substr(0, kLibrary.rfind('/')) + "/../../../emulated-kernels";
const char* const kDeviceHeaders[] = {"arithmetic.h", "cooperation.h", "device.h", "entry.h", "fibers.h", "halves.h"};
const char* const kOptions[] = {"-std=c++17",
                                "-O1",
                                "-w",
                                "-shared",
                                "-fPIC",
                                "-nostdlib",
                                "-nostdinc",
                                "-pipe",
                                "-fvisibility=hidden",
                                "-fno-gnu-unique",
                                "-fno-exceptions",
                                "-fno-threadsafe-statics",
                                "-fno-zero-initialized-in-bss",
                                "-fno-math-errno",
                                "-ffp-contract=off",
                                "-fno-strict-aliasing",
                                "-fwrapv",
                                "-fsanitize=alignment",
                                "-fmax-errors=5"};

struct File {
  string name, text;
};

// The first file is the kernel's own, named ENTRY.cu, or it includes several kernels named ENTRY_POSITION.cu.
struct Program {
  std::vector<File> files;
  string log, cubin;
};

struct Exports {
  void (*thread)(void* arguments);
  const unsigned* parameter_bytes;
  char *static_shared_begin, *static_shared_end;
};

string read_file(const string& path) {
  string text;
  if (FILE* file = fopen(path.c_str(), "re")) {
    char chunk[16384];
    while (size_t bytes = fread(chunk, 1, sizeof chunk, file)) text.append(chunk, bytes);
    fclose(file);
  }
  return text;
}

void write_file(const string& path, const string& text) {
  if (FILE* file = fopen(path.c_str(), "we")) fwrite(text.data(), 1, text.size(), file), fclose(file);
}

string entry_of(const std::vector<File>& files) { return files[0].name.substr(0, files[0].name.rfind('.')); }

// The kernel's file and the headers that it reaches.
std::vector<File> reached_files(std::vector<File> headers) {
  std::vector<File> reached = {headers[0]};
  for (size_t i = 0; i < reached.size(); i++) {
    for (File& header : headers) {
      if (header.name.empty() || reached[i].text.find("#include \"" + header.name + '"') == string::npos) continue;
      reached.push_back(header);
      header.name.clear();
    }
  }
  return reached;
}

bool run_compiler(const string& folder, const string& source) {
  std::vector<string> words = {"g++", "-I" + kRoot + "/device", "-include", "device.h"};
  words.insert(words.end(), std::begin(kOptions), std::end(kOptions));
  words.insert(words.end(), {"-xc++", source, "-xnone", kLibrary, "-l:libm.so.6", "-lgcc", "-okernel.so"});
  std::vector<char*> arguments;
  for (string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  posix_spawn_file_actions_addopen(&actions, 2, "log", O_WRONLY | O_CREAT, 0600);
  pid_t child;
  int status = 1;
  if (posix_spawnp(&child, "g++", &actions, nullptr, arguments.data(), environ) == 0) {
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  }
  posix_spawn_file_actions_destroy(&actions);
  return status == 0;
}

// The path of the shared object, or nothing and a log.
string build(std::vector<File> files, string& log) {
  for (File& file : files) {
    if (string twin = read_file(kRoot + "/twins/" + file.name); !twin.empty()) file.text = twin;
  }
  files[0].text += "\n#include \"entry.h\"\nEMULATOR_EXPORT(" + entry_of(files) + ")\n";
  string key;
  for (const char* option : kOptions) key += option;
  for (const char* name : kDeviceHeaders) key += read_file(kRoot + "/device/" + name);
  for (const File& file : files) key += file.name + '\0' + file.text + '\0';
  string path = kCache + "/" + std::to_string(std::hash<string>()(key)) + ".so";
  if (access(path.c_str(), R_OK) == 0) return path;

  mkdir(kCache.c_str(), 0700);
  string folder = kCache + "/XXXXXX";
  if (!mkdtemp(folder.data())) return log = "can't write to " + kCache + "\n", "";
  for (const File& file : files) write_file(folder + "/" + file.name, file.text);
  bool built = run_compiler(folder, files[0].name) && rename((folder + "/kernel.so").c_str(), path.c_str()) == 0;
  if (!built) return log = "g++ failed in " + folder + ":\n" + read_file(folder + "/log"), "";
  files.push_back({"log", ""});
  for (const File& file : files) unlink((folder + "/" + file.name).c_str());
  rmdir(folder.c_str());
  return path;
}

// Each kernel of a program by its symbol. It is built as if it stood alone, so that every program shares the result.
std::map<string, std::vector<File>> kernels_of(const std::vector<File>& files) {
  std::map<string, std::vector<File>> kernels;
  for (size_t i = 1; i < files.size(); i++) {
    if (files[i].name.substr(files[i].name.rfind('.')) != ".cu") continue;
    std::vector<File> own = files;
    own[0] = files[i];
    const string symbol = entry_of(own), entry = symbol.substr(0, symbol.rfind('_'));
    own[0].name = entry + ".cu";
    own[0].text.replace(own[0].text.rfind(' ' + symbol + '(') + 1, symbol.size(), entry);
    kernels[symbol] = reached_files(own);
  }
  if (kernels.empty()) kernels[entry_of(files)] = files;
  return kernels;
}

using Module = std::map<string, Function>;

constexpr char kMagic[] = "emulated cubin";
constexpr int kCompilationFailed = 6;

}  // namespace

EXPORT int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, 0; }

EXPORT int nvrtcCreateProgram(Program** program, const char* text, const char* name, int count,
                              const char* const* texts, const char* const* names) {
  *program = new Program{{{name, text}}, "", ""};
  for (int i = 0; i < count; i++) (*program)->files.push_back({names[i], texts[i]});
  return 0;
}

EXPORT int nvrtcCompileProgram(Program* program, int, const char* const*) {
  counters.compilations++;
  program->files = reached_files(program->files);
  program->cubin.assign(kMagic, sizeof kMagic);
  for (const File& file : program->files) program->cubin += file.name + '\0' + file.text + '\0';
  program->cubin += '\0';
  for (const auto& [symbol, files] : kernels_of(program->files)) {
    if (build(files, program->log).empty()) return kCompilationFailed;
  }
  return 0;
}

EXPORT int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
EXPORT int nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return *bytes = program->log.size() + 1, 0; }
EXPORT int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), 0; }
EXPORT int nvrtcGetCUBINSize(Program* program, size_t* bytes) { return *bytes = program->cubin.size(), 0; }
EXPORT int nvrtcGetCUBIN(Program* program, char* to) { return program->cubin.copy(to, string::npos), 0; }

EXPORT Status cuModuleLoadData(Module** module, const char* cubin) {
  if (Status status = Call(kOutOfMemory).status) return status;
  if (strcmp(cubin, kMagic) != 0) return refuse(kInvalidImage, "the cubin is from a real NVRTC");
  std::vector<File> files;
  for (const char* at = cubin + sizeof kMagic; *at; at += files.back().name.size() + files.back().text.size() + 2) {
    files.push_back({at, at + strlen(at) + 1});
  }
  Module functions;
  for (const auto& [symbol, own] : kernels_of(files)) {
    string log, path = build(own, log);
    void* object = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_NOW);
    if (!object) return refuse(kInvalidImage, "%s", path.empty() ? log.c_str() : dlerror());
    auto [thread, parameter_bytes, begin, end] = *(Exports*)dlsym(object, "emulator_exports");
    constexpr unsigned kDefaultSharedBytes = 48 * 1024;
    // The linker pads the end.
    if (end - begin > kDefaultSharedBytes + 64) return refuse(kInvalidImage, "over 48 KiB of static shared memory");
    const unsigned room = std::max<int>(0, kDefaultSharedBytes - (end - begin));
    functions[symbol] = {"", thread, parameter_bytes, begin, end, room};
    entry_of(own).copy(functions[symbol].name, sizeof Function::name - 1);
  }
  *module = new Module(functions);
  return kSuccess;
}

EXPORT Status cuModuleUnload(Module* module) {
  ENTER(kSuccess);
  drain_all_streams();
  delete module;
  return kSuccess;
}

EXPORT Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
  ENTER(kSuccess);
  if (!module->count(name)) return kNotFound;
  *function = &module->at(name);
  return kSuccess;
}

EXPORT Status cuFuncGetAttribute(int* value, int attribute, Function* function) {
  ENTER(kSuccess);
  constexpr int kStaticSharedBytes = 1;
  *value = function->static_shared_end - function->static_shared_begin;
  return attribute == kStaticSharedBytes ? kSuccess : kInvalidValue;
}

EXPORT Status cuFuncSetAttribute(Function* function, int attribute, int value) {
  ENTER(kSuccess);
  constexpr int kMostDynamicSharedBytes = 8;
  if (attribute != kMostDynamicSharedBytes || unsigned(value) > emulator::kMaxSharedBytes) return kInvalidValue;
  function->most_dynamic_shared_bytes = value;
  return kSuccess;
}
