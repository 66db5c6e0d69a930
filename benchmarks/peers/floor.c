// libjpeg-turbo decoding windows of files that are already in memory, and nothing else.
//
// Arguments: the threads, and how many windows to decode first, untimed, printing each one's checksum.
// Input: "FILES WINDOWS", then each file's size, a space and its bytes, then "FILE LEFT TOP WIDTH HEIGHT" for
// each window. Output: the library's version, the checksums, and the seconds of wall and CPU time.

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <jpeglib.h>

#define TEXT_OF(value) #value
#define TEXT(value) TEXT_OF(value)

// Upsampled chroma depends on its neighbours. With these columns the pixels are those of a whole decode.
enum { kMargin = 4, kRowsAtOnce = 16, kRowBytes = 4 * JPEG_MAX_DIMENSION };

typedef struct {
  unsigned char* bytes;
  size_t size;
} File;

typedef struct {
  unsigned file, left, top, width, height;
} Window;

typedef struct {
  struct jpeg_decompress_struct jpeg;
  struct jpeg_error_mgr errors;
  unsigned char rows[kRowsAtOnce * kRowBytes];
} Decoder;

static File* files;
static Window* windows;
static size_t window_count;
static atomic_size_t next_window;

static void require(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

static void* allocate(size_t size) {
  void* memory = malloc(size);
  require(memory != NULL, "out of memory");
  return memory;
}

static Decoder* new_decoder(void) {
  Decoder* decoder = allocate(sizeof *decoder);
  decoder->jpeg.err = jpeg_std_error(&decoder->errors);
  jpeg_create_decompress(&decoder->jpeg);
  return decoder;
}

// The library's defaults, the accurate integer DCT and smooth upsampling, are Pillow's and Feedline's too.
static void decode(Decoder* decoder, Window window, unsigned long long* checksum) {
  struct jpeg_decompress_struct* jpeg = &decoder->jpeg;
  jpeg_mem_src(jpeg, files[window.file].bytes, files[window.file].size);
  jpeg_read_header(jpeg, TRUE);
  jpeg->out_color_space = jpeg->num_components == 4 ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(jpeg);

  JDIMENSION left = window.left > kMargin ? window.left - kMargin : 0;
  const JDIMENSION right = window.left + window.width + kMargin, bottom = window.top + window.height;
  JDIMENSION columns = (right < jpeg->output_width ? right : jpeg->output_width) - left;
  jpeg_crop_scanline(jpeg, &left, &columns);
  if (window.top) jpeg_skip_scanlines(jpeg, window.top);

  const unsigned channels = jpeg->output_components;
  JSAMPROW rows[kRowsAtOnce];
  for (int row = 0; row < kRowsAtOnce; ++row) rows[row] = decoder->rows + row * ((columns * channels + 63) & ~63u);
  while (jpeg->output_scanline < bottom) {
    const JDIMENSION wanted = bottom - jpeg->output_scanline;
    const JDIMENSION read = jpeg_read_scanlines(jpeg, rows, wanted < kRowsAtOnce ? wanted : kRowsAtOnce);
    for (unsigned row = 0; checksum && row < read; ++row)
      for (unsigned at = 0; at < window.width * channels; ++at)
        *checksum += rows[row][(window.left - left) * channels + at];
  }
  jpeg_abort_decompress(jpeg);
}

static void* work(void* decoder) {
  for (size_t index; (index = next_window++) < window_count;) decode(decoder, windows[index], NULL);
  return NULL;
}

static void read_input(void) {
  size_t file_count;
  require(scanf("%zu %zu", &file_count, &window_count) == 2, "the input has no counts");
  files = allocate(file_count * sizeof *files);
  windows = allocate(window_count * sizeof *windows);
  for (File* file = files; file < files + file_count; ++file) {
    require(scanf("%zu", &file->size) == 1 && getchar() == ' ', "a file has no size");
    file->bytes = allocate(file->size);
    require(fread(file->bytes, 1, file->size, stdin) == file->size, "a file is cut short");
  }
  for (Window* w = windows; w < windows + window_count; ++w)
    require(scanf("%u %u %u %u %u", &w->file, &w->left, &w->top, &w->width, &w->height) == 5, "a window is missing");
}

static double seconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int count, char** arguments) {
  require(count == 3, "usage: floor THREADS CHECKED_WINDOWS");
  const int thread_count = atoi(arguments[1]), checked = atoi(arguments[2]);
  read_input();
  puts(TEXT(LIBJPEG_TURBO_VERSION));

  Decoder* decoders[thread_count];
  for (int thread = 0; thread < thread_count; ++thread) decoders[thread] = new_decoder();
  for (int index = 0; index < checked; ++index) {
    unsigned long long checksum = 0;
    decode(decoders[index % thread_count], windows[index], &checksum);
    printf("%llu\n", checksum);
  }

  pthread_t threads[thread_count];
  const double began = seconds(CLOCK_MONOTONIC), used = seconds(CLOCK_PROCESS_CPUTIME_ID);
  for (int thread = 0; thread < thread_count; ++thread)
    require(!pthread_create(&threads[thread], NULL, work, decoders[thread]), "cannot start a thread");
  for (int thread = 0; thread < thread_count; ++thread) pthread_join(threads[thread], NULL);
  printf("%f %f\n", seconds(CLOCK_MONOTONIC) - began, seconds(CLOCK_PROCESS_CPUTIME_ID) - used);
}
