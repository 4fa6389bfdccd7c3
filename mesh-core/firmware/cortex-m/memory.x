/* The board has more of both. These are the bounds that the example keeps to. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 96K
  RAM   : ORIGIN = 0x20000000, LENGTH = 32K
}
